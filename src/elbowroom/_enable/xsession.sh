# Written by `elbowroom enable`. Debian's Xsession sources it, and later runs `ssh-agent $STARTUP`.
# ssh-agent is setgid, which clears LD_LIBRARY_PATH, so the session goes through a script that sets it again.
# The link to that script has the session's name, since Xsession's later parts choose by it.

_er_base=@BASE@ _er_chooser=/etc/X11/Xsession.d/50x11-common_determine-startup
if [ -z "${STARTUP-}" ] && [ -r "$_er_chooser" ]; then . "$_er_chooser"; fi
_er_link=${STARTUP:+${STARTUP%% *}}
_er_link=$_er_base/sessions/${_er_link##*/}
case $_er_link in
*/ | *[[:space:]*?[]*) ;; # $STARTUP is expanded without quotes
*)
    if [ -x "$_er_base/session.sh" ] && [ -s "$_er_base/session.sh" ] &&
        mkdir -p "$_er_base/sessions" && ln -sfn ../session.sh "$_er_link"; then
        STARTUP="$_er_link $STARTUP"
    fi
    ;;
esac
unset _er_base _er_chooser _er_link
