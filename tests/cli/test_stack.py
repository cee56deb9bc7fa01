"""`blocksieve stack`. Real shells run what it prints, against programs that only record their arguments."""

import json
import os
import platform
import shutil
import subprocess

import pytest

from blocksieve import cli
from blocksieve.cli.common import driver
from support.checkout import ROOT

OURS = (
    ("--no-index", "--no-deps", "blocksieve"),
    ("numpy>=1.23", "ml_dtypes>=0.4", "safetensors>=0.4.3", "rich>=13", "packaging>=23.2"),
)
SAMPLE = ROOT / "tests" / "cli" / "gpu_profiles.json"
RECORDER = """#!/bin/sh
printf '%s\\037' "${0##*/}" "$@" >> "$RECORD"; echo >> "$RECORD"
"""
SHELLS = {"dash": ["dash"], "bash": ["bash"], "pwsh": ["pwsh", "-NoProfile", "-NonInteractive", "-File"]}
PIP = "-m", "pip", "install"
AWKWARD = "a b'; intruder; ' $(intruder) `intruder` $HOME %PATH% !x! ^ & | > y * ~ # \\"


@pytest.fixture(autouse=True)
def _on_x86(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")


@pytest.fixture
def config():
    return json.loads(SAMPLE.read_text())


@pytest.fixture
def stack(config, tmp_path, capsys):
    """Runs the command on `config` as it now is, or on `content`. Gives stdout, or the one line of a refusal."""

    def printed(*arguments, status=0, content=None):
        (tmp_path / "config.json").write_bytes(json.dumps(config).encode() if content is None else content)
        assert cli.main(["stack", str(tmp_path / "config.json"), *arguments]) == status
        out, err = capsys.readouterr()
        if status == 2:
            assert (out, len(err.splitlines())) == ("", 1)
            return err
        assert bool(err) == bool(status)
        return json.loads(out) if "--json" in arguments else out

    return printed


@pytest.fixture
def kernel(config, stack):
    """The step and the problems of a profile with Python 3.12 and this entry."""

    def outcome(entry, system="linux", status=0):
        config["components"]["kernels"]["fused"]["cmd"] = entry
        report = stack("--profile", "RTX_50", "--os", system, "--json", status=status)
        return report["steps"][2], report["problems"]

    return outcome


@pytest.fixture(params=SHELLS)
def execute(request, stack, tmp_path):
    """The calls that RTX_40's script makes, without the last part of a program's name, and then KERNEL_CACHE."""
    name, *flags = SHELLS[request.param]
    if os.name != "posix" or not (shell := shutil.which(name)):
        pytest.skip(f"needs {name}, and stand-in programs that are sh scripts")
    pythons = "bin/python", "python.exe", "Scripts/python.exe"
    programs = "micromamba", "py", "python3.12", "git", "pip", "intruder", "last"
    for program in *programs, *(f"blocksieve-rtx_40/{python}" for python in pythons):
        (tmp_path / program).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / program).write_text(RECORDER)
        (tmp_path / program).chmod(0o755)

    def calls(*options, status=0, edit=str):
        windows = name == "pwsh"
        script = stack("--profile", "RTX_40", "--os", "windows" if windows else "linux", *options, status=status)
        assert script.replace("\n", "").isprintable()
        (tmp_path / "script.ps1").write_text(f'{edit(script)}last "${"env:" * windows}KERNEL_CACHE"\n')
        record = tmp_path / "record"
        record.write_text("")
        quiet = {"POWERSHELL_TELEMETRY_OPTOUT": "1", "POWERSHELL_UPDATECHECK": "Off", "HOME": str(tmp_path)}
        variables = {**os.environ, **quiet, "PATH": f"{tmp_path}:{os.defpath}", "RECORD": str(record)}
        result = subprocess.run([shell, *flags, "script.ps1"], cwd=tmp_path, env=variables, capture_output=True)
        assert (result.returncode, result.stderr) == (0, b"")
        return [
            tuple(line.split("\x1f")[:-1]) for line in record.read_text().replace(".exe\x1f", "\x1f").split("\n")[:-1]
        ]

    calls.windows = name == "pwsh"
    return calls


def test_a_shell_makes_the_right_calls(execute):
    quantised = "https://example.org/quantised-2.0-cp39-abi3-win_amd64.whl"
    installs = [
        ("torch==2.8.0+cu128", "torchvision", "--index-url", "https://example.org/cuda"),
        *([("-U", "triton-windows<3.5"), (quantised,)] if execute.windows else [("-U", "triton<3.5")]),
        ("fused>=1.0,<2",),
        *[("narrow",)] * execute.windows,
        *OURS,
    ]
    rest = [*(("python", *PIP, *arguments) for arguments in installs), ("last", "my cache")]
    create = "micromamba", "create", "-y", "-p", "./blocksieve-rtx_40", "-c", "conda-forge", "python=3.12.1", "pip"
    assert execute() == [create, *rest]
    launcher = ("py", "-3.12") if execute.windows else ("python3.12",)
    assert execute("--venv") == [(*launcher, "-m", "venv", "blocksieve-rtx_40"), *rest]


def test_no_field_of_the_file_escapes_into_the_shell(config, execute):
    breaks = "\n", "\r", "\\\n", "`\n", "\x00", "\x1b[2J", "\x85", "\u2028", "\u202e", "\ud800", "#>", "\u2019;", '";'
    texts = [f"x{character} intruder" for character in breaks]
    url = "https://example.org/a%2Bb/$(intruder)/`intruder`/';intruder;'/x-1-py3-none-any.whl?a=1&b=*"
    marker = "x; python_version < '4'"
    kernels = {text: {"label": text, "cmd": f"'{text}' {text}"} for text in texts}
    config["components"]["kernels"] = {**kernels, "quoted": {"cmd": f'"{url}" "{marker}"'}}
    config["gpu_profiles"]["RTX_40"] = {
        **{text: text for text in texts},
        "python": "new",
        "kernels": [*texts, *(f"absent {text}" for text in texts), "quoted"],
        "env": {**dict.fromkeys(texts, "1"), **{f"V{i}": text for i, text in enumerate(texts)}},
    }
    config["gpu_profiles"]["RTX_40"]["env"]["KERNEL_CACHE"] = AWKWARD
    expected = [("python", *PIP, url, marker), *(("python", *PIP, *ours) for ours in OURS), ("last", AWKWARD)]
    assert execute(status=1)[1:] == expected


def test_a_profiles_key_cannot_choose_the_folder(config, stack):
    key = "../x\n$(intruder)"
    config["gpu_profiles"][key] = config["gpu_profiles"]["GTX_10"]
    commands = [line for line in stack("--profile", key, "--os", "linux").splitlines() if line and line[0] != "#"]
    assert len(commands) == 4
    assert all("./blocksieve--x-intruder-" in command for command in commands)


@pytest.mark.parametrize(
    "entry",
    [
        *("a && b", "a; b", "a | b", "a & b", "a > b", "a\nb", "$(a)", "`a`", "a # b", '"a'),
        *("pip install a", "git clone a", "setup.py develop", "yarn install a", "./build.sh", "python -m a"),
        *("a --target /usr", "a --targ=/usr", '"--python=/bin/sh" a', "-r https://example.org/list", "-e a", "-Ura"),
        *("a --trusted-host example.org", "a -i", "a -i --target", "a --index-url=file:///etc", "a --no-binary -e"),
        *("'a --target /usr'", "''", "https://example.org/run", "'a @ file:///etc'", "git+ssh://example.org/a"),
    ],
)
def test_shell_lines_and_strange_options_are_left_for_review(kernel, stack, entry):
    step, problems = kernel(entry)
    assert (step["command"], step["entry"], problems) == (None, entry, [])
    assert f"\n#   {entry}\n".replace("a\nb", r"a\nb") in stack("--profile", "RTX_50", "--os", "linux")


@pytest.mark.parametrize(
    ("entry", "arguments"),
    [
        (" a[b,c]\t--pre\n", "'a[b,c]' --pre"),
        ("{pip} --no-build-isolation git+https://example.org/a", "--no-build-isolation git+https://example.org/a"),
        ("a --extra-index-url=https://example.org --no-binary :all:", None),
        ("'a @ https://example.org/a-1.tar.gz'", None),
    ],
)
def test_arguments_that_are_passed_on(kernel, entry, arguments):
    assert kernel(entry)[0]["command"] == f"./blocksieve-rtx_50/bin/python -m pip install {arguments or entry}"


def test_a_shell_line_gets_the_environments_pip(config, stack, execute):
    config["components"]["kernels"]["fused"]["cmd"] = "{pip} ninja && {pip} git+https://example.org/a"
    config["gpu_profiles"]["RTX_40"] = {"python": "new", "kernels": ["fused"]}
    calls = execute(edit=lambda script: script.replace("\n#   ", "\n"))
    assert calls[1:3] == [("python", *PIP, "ninja"), ("python", *PIP, "git+https://example.org/a")]
    assert execute()[1] == ("python", *PIP, *OURS[0])
    assert "{pip}" not in json.dumps(stack("--profile", "RTX_40", "--json"))


@pytest.mark.parametrize("home", ["~", "$HOME", "${HOME}", "%UserProfile%"])
@pytest.mark.parametrize("rest", ["", "/hf", "/it's $(intruder)"])
def test_the_home_folder_is_filled_in(config, execute, tmp_path, home, rest):
    config["components"]["kernels"]["fused"]["cmd"] = f"'{home}/a-1-py3-none-any.whl'"
    config["gpu_profiles"]["RTX_40"] = {"python": "new", "kernels": ["fused"], "env": {"KERNEL_CACHE": home + rest}}
    _, wheel, *_, variable = execute()
    assert (wheel[-1], variable) == (f"{tmp_path}/a-1-py3-none-any.whl", ("last", f"{tmp_path}{rest}"))


@pytest.mark.parametrize(
    ("value", "unfilled"),
    [
        ("$XDG_CACHE_HOME/hf", "$XDG_CACHE_HOME"),
        ("~/${USER}/$(hostname)", "${USER}, $(hostname)"),
        (r"%LOCALAPPDATA%\hf", "%LOCALAPPDATA%"),
        ("~ada/hf:~/hf", "~ada, ~"),
        ("{dir}/hf", "{dir}"),
        *((plain, None) for plain in ("~/hf", "a~/b", "50%", "https://example.org/%C3%A9%2Bcu%20", '{"a": 1}')),
    ],
)
def test_what_is_not_filled_in_is_noted(config, stack, value, unfilled):
    config["gpu_profiles"]["GTX_10"]["env"] = {"CACHE": value}
    notes = [line for line in stack("--profile", "GTX_10", "--os", "linux").splitlines() if line.startswith("# NOTE")]
    assert [note.rpartition(": ")[2] for note in notes] == [unfilled] * bool(unfilled)


@pytest.mark.parametrize("entry", ["cd {dir} && echo ${X}", "a -f https://example.org/{dir}"])
def test_an_unknown_placeholder_in_a_command_is_noted(kernel, entry):
    assert kernel(entry)[0]["note"].endswith(": {dir}")


def test_powershell_keeps_backslashes_and_gets_no_quote_that_it_would_mangle(kernel):
    assert kernel("\"a; os_name == 'nt'\"", "windows")[0]["command"].endswith(" 'a; os_name == ''nt'''")
    for entry in "'a; os_name == \"nt\"'", "https://example.org/\u2019/a-1-py3-none-any.whl":
        assert "cannot be passed safely" in kernel(entry, "windows")[0]["reason"]
    assert kernel(r"C:\new\a-1-py3-none-any.whl", "windows")[0]["command"].endswith(r" 'C:\new\a-1-py3-none-any.whl'")


def test_variables_are_repeated_for_later_shells(config, stack):
    config["gpu_profiles"]["GTX_10"]["env"] = {"THREADS": 4}
    assert "\n# Then, in each new shell: export THREADS=4\n" in stack("--profile", "GTX_10", "--os", "linux")


def test_variables_that_run_code_are_left_for_review(config, stack):
    names = "PROMPT_COMMAND", "PS1", "LD_PRELOAD", "Path", "RANDOM", "PIP_INDEX_URL"
    config["gpu_profiles"]["GTX_10"]["env"] = {**dict.fromkeys(names, "x"), "THREADS": 4}
    report = stack("--profile", "gtx_10", "--os", "linux", "--json")
    assert report["env"] == {"THREADS": "4"}
    assert {step["entry"] for step in report["steps"]} == {None, *(f"{name}=x" for name in names)}


@pytest.mark.parametrize(
    ("tags", "system", "fault"),
    [
        ("cp312-cp312-linux_x86_64", "linux", None),
        ("cp39-abi3-manylinux2014_x86_64.manylinux_2_17_x86_64", "linux", None),
        ("py3-none-win_amd64", "windows", None),
        ("py2.py3-none-any", "windows", None),
        ("cp310-cp310-linux_x86_64", "linux", "not for Python 3.12"),
        ("cp313-abi3-win_amd64", "windows", "not for Python 3.12"),
        ("cp312-cp312t-win_amd64", "windows", "not for Python 3.12"),
        ("py2-none-any", "linux", "not for Python 3.12"),
        ("cp312-cp312-win_amd64", "linux", "not for Linux"),
        ("cp312-cp312-linux_aarch64", "linux", "not for Linux on x86_64"),
        ("cp312-cp312-linux_x86_64", "windows", "not for Windows"),
        ("cp312", "linux", "not a valid name"),
    ],
)
def test_wheel_tags(kernel, tags, system, fault):
    for form in "https://example.org/{}#sha256=00", "'a @ https://example.org/{}?download=1'":
        step, problems = kernel(form.format(f"a-1%2Bcu12-{tags}.whl"), system, status=int(bool(fault)))
        assert (step["command"] is None) == bool(fault)
        assert [fault in problem and f"a-1+cu12-{tags}.whl" in problem for problem in problems] == [True] * bool(fault)


def test_faults_of_a_profile_are_all_reported(config, stack):
    config["gpu_profiles"]["RTX_30"].update(flash="v9", kernels=["absent", "fused"], torch="rocm")
    config["components"]["python"]["old"]["ver"] = "3.8"
    del config["components"]["torch"]["rocm"]["cmd"]["linux"]
    script = stack("--profile", "RTX_30", "--os", "linux", status=1)
    problems = [line for line in script.splitlines() if line.startswith("# PROBLEM")]
    causes = "Python 3.9 or later", "no command for Linux", "flash component 'v9'", "kernels component 'absent'"
    assert [cause in problem for cause, problem in zip(causes, problems)] == [True] * 4
    assert "install 'fused>=1.0,<2'" in script


GPUS = {
    "GTX_10": "NVIDIA GeForce GTX 1050 Ti|Tesla V100-SXM2-32GB|Quadro P5000|TITAN X|Tesla P40|1080ti",
    "RTX_20": "Tesla T4|GTX 1650 Ti with Max-Q Design|Quadro RTX 5000|RTX 2080 SUPER|NVIDIA TITAN RTX|T1000 8GB|MX450",
    "RTX_30": "RTX 3050|NVIDIA GeForce RTX 3050 6GB Laptop GPU|A5000|NVIDIA RTX A4000|rtx3050ti|RTX 2050|A40"
    "|NVIDIA A10G|NVIDIA A100-SXM4-40GB|A100 80GB PCIe",
    "RTX_40": "NVIDIA H100 80GB HBM3|H100 NVL|H200|GH200 480GB|L40S|RTX 4050 Laptop GPU|RTX 5000 Ada Generation"
    "|GeForce RTX™ 4070 Ti SUPER|RTX 4090 D|NVIDIA RTX 4000 SFF Ada Generation|rtx_4090",
    "RTX_50": "RTX 5090|NVIDIA B200|NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition|NVIDIA GB10|5070 Ti",
    "AMD_GFX110X": "gfx1100|GFX1103|gfx110X|AMD Radeon RX 7900 XTX|gfx1102:xnack-",
    "AMD_GFX1151": "gfx1151|AMD Radeon(TM) 8060S Graphics",
    "AMD_GFX1201": "Radeon (gfx1201)|RX 9070 XT",
}
CAPABILITIES = {"GTX_10": "5.2 7.0 7.2", "RTX_20": "7.5", "RTX_30": "8.0 8.6 8.7", "RTX_40": "8.9 9.0"}
CAPABILITIES["RTX_50"] = "10.0 12.1 14.0"


@pytest.mark.parametrize("profile", GPUS)
def test_the_profile_follows_the_architecture(stack, profile):
    for name in GPUS[profile].split("|"):
        assert stack("--gpu", name, "--json")["profile"] == profile, name
    for capability in CAPABILITIES.get(profile, "").split():
        assert stack("--capability", capability, "--json")["profile"] == profile, capability


@pytest.mark.parametrize("name", ["RTX 5000", "RTX 6090", "Arc A770", "Apple M4", "RX 5050", "H1000", "", "40"])
def test_an_unknown_name_asks_for_the_capability(stack, name):
    assert "give --capability" in stack("--gpu", name, status=2)


def test_by_default_the_machines_gpu_decides(stack, monkeypatch):
    monkeypatch.setattr(driver, "describe", driver.absent)
    assert "found no NVIDIA GPU" in stack(status=2)
    monkeypatch.setattr(driver, "describe", lambda: {"gpus": [{"name": "RTX 5090", "capability": "8.6"}]})
    assert stack("--json")["profile"] == "RTX_30"


def test_however_an_editor_saved_it(stack):
    text = SAMPLE.read_text()
    reordered = json.dumps(json.loads(text, object_pairs_hook=lambda pairs: dict(reversed(pairs))), indent="\t")
    forms = text.encode("utf-8-sig"), text.replace("\n", "\r\n").encode(), text.encode("utf-16"), reordered.encode()
    for options in ("--os", "linux"), ("--os", "windows", "--json"):
        expected = stack("--profile", "RTX_40", *options)
        assert [stack("--profile", "RTX_40", *options, content=form) for form in forms] == [expected] * 4
    assert "python=3.10 " in stack(
        "--capability", "6.1", "--os", "linux", content=text.replace('"3.10.4"', "3.10").encode()
    )


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"components": {', '"components": {,', "line 2"),
        ('"components": {', '"components": ' + "[" * 100_000, "as JSON"),
        ('"components": {', '"components": {' + " " * (1 << 20), "over 1 MiB"),
        ('"gpu_profiles"', '"profiles"', "gpu_profiles in"),
        ('"RTX_20"', '"GTX_10"', "'GTX_10' is given twice"),
        ('"GTX_10"', '"GTX_9"', "no profile GTX_10; --profile can name one of: AMD_GFX110X"),
        ('"old": {', '"older": {', "python component 'old'"),
        ("3.10.4", "3.10 --evil", "expected a version"),
        ('"triton": null', '"triton": {"a": 1}', "triton of the profile GTX_10 is an object"),
        ('"triton": null', '"env": {"A": true}', "variable A of the profile GTX_10 is a boolean"),
        ('"cmd": "torch==', '"command": "torch==', "components.torch.cuda.cmd is missing"),
    ],
    ids=lambda text: text[:24],
)
def test_a_bad_file(stack, old, new, cause):
    assert cause in stack("--capability", "6.1", content=SAMPLE.read_text().replace(old, new).encode(), status=2)


def test_bad_options(stack):
    assert "expected MAJOR.MINOR" in stack("--capability", "86", status=2)
    assert "not allowed with" in stack("--capability", "8.6", "--gpu", "T4", status=2)
    assert "no profile AMD_GFX1030" in stack("--gpu", "gfx1030", status=2)
