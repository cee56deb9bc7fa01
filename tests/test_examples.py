"""The Python example does what it says. test_c_abi.py runs the C one."""

from checkout import ROOT, run_python


def test_select_and_attend():
    report = dict(line.split(": ") for line in run_python(ROOT / "examples" / "select_and_attend.py").splitlines())
    assert (report["back end"], report["density"]) == ("cpu", "0.125")
    assert float(report["relative error"]) < 0.05
