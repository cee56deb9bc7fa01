"""The interface of SPADE (sparseDiTEngine), translated onto Blocksieve. Its names are in the submodules."""

__all__: list[str] = []
