"""Tells a second launch of the same job from a different job."""

import functools
import hashlib
import os
from collections.abc import Mapping, Sequence

from elbowroom._config.settings import VARIABLES

# Variables that say where a command was typed, and not what it computes. A trailing * matches any ending.
# In doubt, a variable stays out of this list: a missed duplicate costs less than a wrongly refused job.
_INCIDENTAL = " ".join(
    (
        # shells and their prompts
        "_ __CF* __MISE_* __fish_* _P9K_* _ZL_* _ZO_* SHELL SHLVL PWD OLDPWD PS0 PS1 PS2 PS3 PS4 PROMPT",
        "RPROMPT PROMPT_COMMAND PROMPT_DIRTRIM HISTFILE HISTSIZE HISTFILESIZE HISTCONTROL HISTIGNORE",
        "HISTTIMEFORMAT BASH_FUNC_* ZSH ZSH_* ZDOTDIR USER_ZDOTDIR FPATH STARSHIP_* POSH_* P9K_* ATUIN_*",
        "MCFLY_* FZF_* DIRENV_* FNM_MULTISHELL_* CONDA_SHLVL CONDA_PROMPT_MODIFIER CONDA_PREFIX_* _CE_*",
        "_OLD_VIRTUAL_* VIRTUAL_ENV_PROMPT VIRTUAL_ENV_DISABLE_PROMPT MAIL MOTD_SHOWN INPUTRC",
        # terminals
        "TERM TERM_* TERMCAP TERMINFO TERMINFO_DIRS TERMINAL TERMINAL_* TERMINATOR_* COLUMNS LINES TTY",
        "GPG_TTY COLORTERM COLORFGBG CLICOLOR CLICOLOR_FORCE FORCE_COLOR NO_COLOR LS_COLORS LSCOLORS",
        "ALACRITTY_* GHOSTTY_* GNOME_TERMINAL_* ITERM_* KITTY_* KONSOLE_* LC_TERMINAL* TILIX_* VTE_* WARP_*",
        "WEZTERM_* WT_SESSION WT_PROFILE_ID WSL_INTEROP WSLENV XTERM_* SHELL_SESSION_ID PROFILEHOME",
        # multiplexers
        "TMUX* STY WINDOW ZELLIJ* BYOBU_*",
        # logins and desktops
        "SSH_* MOSH_* KRB5CCNAME GPG_AGENT_INFO DISPLAY WAYLAND_DISPLAY XAUTHORITY WINDOWID WINDOWPATH",
        "DBUS_* XDG_SESSION_* XDG_SEAT* XDG_VTNR XDG_ACTIVATION_TOKEN XDG_CURRENT_DESKTOP XDG_MENU_PREFIX",
        "XDG_RUNTIME_DIR XDG_DATA_DIRS XDG_CONFIG_DIRS DESKTOP_* GDMSESSION SESSION_MANAGER GIO_LAUNCHED_*",
        "INVOCATION_ID JOURNAL_STREAM MANAGERPID SYSTEMD_EXEC_PID SECURITYSESSIONID SUDO_COMMAND LANG",
        "LANGUAGE LC_*",
        # editors' terminals, and the helpers that they put in place
        "VSCODE_* CURSOR_TRACE_ID ZED_* ELECTRON_* CHROME_DESKTOP ORIGINAL_XDG_CURRENT_DESKTOP GIT_ASKPASS",
        "BUNDLED_DEBUGPY_PATH DEBUGPY_ADAPTER_ENDPOINTS PYDEVD_DISABLE_FILE_VALIDATION PYTHONSTARTUP",
        "PYTHON_BASIC_REPL PYCHARM_* INTELLIJ_* JEDITERM_* _INTELLIJ_* INSIDE_EMACS EMACS_VTERM_PATH NVIM",
        "NVIM_* VIM VIM_* VIMRUNTIME MYVIMRC JPY_* JUPYTER_SERVER_* BROWSER EDITOR VISUAL GIT_EDITOR PAGER",
        "GIT_PAGER MANPAGER LESS LESSOPEN LESSCLOSE",
    )
).split()
_NAMES = frozenset((*_INCIDENTAL, *VARIABLES.values()))
_PREFIXES = tuple(name[:-1] for name in _INCIDENTAL if name.endswith("*"))
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "LIBRARY_PATH", "PYTHONPATH", "MANPATH", "INFOPATH", "CPATH")
_EDITORS_DIRECTORIES = ("/.vscode/", "/.vscode-server", "/.cursor-server/", "/vscode/vscode-server/")


def fingerprint(
    command: Sequence[str], cwd: str, environ: Mapping[str, str], streams: Sequence[object] = ()
) -> str:
    """Return a hash that is equal for the same command, directory and environment, from whichever terminal.

    `streams` identifies the files or pipes to which its stdin and stdout are redirected.
    """
    parts = (list(command), os.path.normpath(cwd), _digest(tuple(environ.items())), *streams)
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def digest(value: object) -> str:
    """Return the key under which a command's sizes are learned."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def is_incidental(name: str) -> bool:
    """Return whether a variable only says where a command was typed."""
    return name in _NAMES or name.startswith(_PREFIXES)


def effective_value(name: str, value: str) -> str:
    """Return a variable's value without what differs between terminals."""
    return _search_path(value) if name in _SEARCH_PATHS else value


@functools.lru_cache(maxsize=1)  # it is the same for each line of a batch
def _digest(environ: tuple[tuple[str, str], ...]) -> str:
    variables = sorted(
        (name, effective_value(name, value)) for name, value in environ if not is_incidental(name)
    )
    return hashlib.sha256(ascii(variables).encode()).hexdigest()


def _search_path(value: str) -> str:
    """Return a search path without editors' folders, and without the repeats that nested shells add."""
    entries = dict.fromkeys(value.split(os.pathsep))
    return os.pathsep.join(e for e in entries if not any(part in e for part in _EDITORS_DIRECTORIES))
