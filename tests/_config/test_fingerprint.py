import pytest

from elbowroom._config.fingerprint import fingerprint

COMMAND = ["python", "a b", "caf\udce9"]
ENVIRON = {"PATH": "/venv/bin:/bin", "NAME": "\udce9"}
FIRST = fingerprint(COMMAND, "/p", ENVIRON)


def test_another_terminal_is_the_same_job():
    names = "TERM TERM_PROGRAM SHLVL _ OLDPWD PWD SSH_TTY TMUX_PANE STY DISPLAY XDG_SESSION_ID VSCODE_PID PS1"
    elsewhere = dict.fromkeys([*names.split(), "ELBOWROOM_LABEL"], "x") | ENVIRON
    elsewhere["PATH"] = "/home/me/.vscode-server/bin/remote-cli:/venv/bin:/bin:/venv/bin"
    assert fingerprint(COMMAND, "/p/", elsewhere) == FIRST


@pytest.mark.parametrize(
    "name", ["SEED", "CUDA_VISIBLE_DEVICES", "WINDOW_SIZE", "TERMS", "PATH", "LANG_PAIR"]
)
def test_another_variable_is_another_job(name):
    assert fingerprint(COMMAND, "/p", ENVIRON | {name: "2"}) != FIRST


def test_words_directory_and_search_order_count():
    assert fingerprint(["python", "a", "b", "caf\udce9"], "/p", ENVIRON) != FIRST
    assert fingerprint(COMMAND, "/q", ENVIRON) != FIRST
    assert fingerprint(COMMAND, "/p", ENVIRON | {"PATH": "/bin:/venv/bin"}) != FIRST
