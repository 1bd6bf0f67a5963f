#compdef kymo
# Completion of kymo for zsh. `kymo --complete` knows the options; see src/cli/complete.h.

local -a lines head whole open expl
local line name program=${(Q)words[1]}
lines=(${(f)"$(${program/#\~\//$HOME/} --complete "${(@Q)words[2,CURRENT-1]}" "$PREFIX" 2>/dev/null)"})
head=(${=lines[1]})

if [[ $head[1] == command ]]; then
  shift $head[2] words
  (( CURRENT -= head[2] ))
  _normal
  return
fi

(( head[2] )) && compset -p $head[2]
case $head[1] in
words)
  for line in $lines[2,-1]; do
    name=${line%%$'\t'*}
    line=${line#*$'\t'}
    if [[ $name == *= ]]; then open+=($name); else whole+=("${name//:/\\:}${line:+:$line}"); fi
  done
  _describe argument whole -- open -S ''
  ;;
files) _files ;;
folders) _files -/ ;;
programs) _alternative 'commands:program:_command_names -e' 'files:file:_files' ;;
pids) _pids ;;
users) _users ;;
groups) _groups ;;
*) return 1 ;;
esac
