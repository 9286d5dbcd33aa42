# Written by `elbowroom enable`. It puts the shim for this machine's driver first on LD_LIBRARY_PATH.
# sh, bash and zsh source it, perhaps under `set -eu`. Once the links exist, it starts no process.

# Takes the driver's folder. The link that the loader looks for comes last.
# There is no libnvidia-ml.so, since by that name NVML's finder must reach the real one.
_elbowroom_link() {
    command -p mkdir -p "$_er_links" &&
        command -p ln -sfn "$1/libcuda.so.1" "$_er_links/libelbowroom-driver.so" &&
        command -p ln -sf "$_er_base/fallbacks" "$_er_base/start-governor.sh" "$_er_links" || return
    if [ -e "$1/libnvidia-ml.so.1" ] && [ -x "$_er_base/libelbowroom-nvml.so" ]; then
        command -p ln -sfn "$1/libnvidia-ml.so.1" "$_er_links/libelbowroom-driver-nvml.so" &&
            command -p ln -sfn "$_er_base/libelbowroom-nvml.so" "$_er_links/libnvidia-ml.so.1" || return
    fi
    command -p ln -sfn "$_er_base/libelbowroom-shim.so" "$_er_links/libcuda.so" &&
        command -p ln -sfn "$_er_base/libelbowroom-shim.so" "$_er_links/libcuda.so.1"
}

# Takes folders, and keeps the first that has a driver.
_elbowroom_find() {
    for _er_each in "$@"; do
        if [ -z "$_er_driver" ] && [ -e "$_er_each/libcuda.so.1" ]; then _er_driver=$_er_each; fi
    done
}

# Sets a variable that the user has left alone, and lists it for `disable`.
_elbowroom_default() {
    export "$1=$2" "_ELBOWROOM_DEFAULTS=${_ELBOWROOM_DEFAULTS:+$_ELBOWROOM_DEFAULTS,}$1"
}

_elbowroom_activate() {
    _er_base=@BASE@
    _er_rest=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:} _er_kept='' _er_driver='' _er_host=''
    while [ -n "$_er_rest" ]; do
        _er_entry=${_er_rest%%:*} _er_rest=${_er_rest#*:}
        case $_er_entry in
        */@LINKS@) continue ;;
        /*) _elbowroom_find "$_er_entry" ;;
        esac
        _er_kept=$_er_kept:$_er_entry
    done
    { read -r _er_host </proc/sys/kernel/hostname; } 2>/dev/null || :
    @HOSTS@
    _elbowroom_find @DRIVERS@

    _er_links=$_er_base/drivers$_er_driver/@LINKS@
    if [ -n "$_er_driver" ] && [ -x "$_er_base/libelbowroom-shim.so" ] && [ -s "$_er_base/libelbowroom-shim.so" ] &&
        { [ -e "$_er_links/libcuda.so.1" ] || (umask 077 && _elbowroom_link "$_er_driver") 2>/dev/null; }; then
        export "LD_LIBRARY_PATH=$_er_links$_er_kept"
        @DEFAULTS@
    elif [ -n "$_er_kept" ]; then
        LD_LIBRARY_PATH=${_er_kept#:}
    elif [ -n "${LD_LIBRARY_PATH-}" ]; then
        unset LD_LIBRARY_PATH
    fi
}

# A job has its own shim.
if [ -z "${_ELBOWROOM_JOB-}" ]; then _elbowroom_activate; fi
unset -f _elbowroom_link _elbowroom_find _elbowroom_default _elbowroom_activate
unset _er_base _er_rest _er_kept _er_driver _er_host _er_entry _er_each _er_links
