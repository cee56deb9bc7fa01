from spade.core.transform.compile import compile

__all__ = ["compile"]
