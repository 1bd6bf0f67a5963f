# Completion of kymo for bash. `kymo --complete` knows the options; see src/cli/complete.h.

_kymo() {
  # shellcheck disable=SC2034 # _init_completion sets them all
  local cur prev words cword kind number lines
  _init_completion -n '=:' || return
  __expand_tilde_by_ref 'words[0]'
  {
    read -r kind number
    mapfile -t lines
  } < <("${words[0]}" --complete "${words[@]:1:cword-1}" "$cur" 2>/dev/null)

  if [[ $kind == command ]]; then
    # bash cuts words at = and :, so it counts more of them.
    local IFS='' offset=0 passed=''
    local before="${COMP_WORDS[0]}${words[*]:1:number-1}"
    unset IFS
    while ((${#passed} < ${#before} && offset < COMP_CWORD)); do passed+=${COMP_WORDS[offset++]}; done
    _command_offset "$offset"
    return
  fi

  # bash replaces only $2, the end of the word. What it must keep of that goes before each answer.
  local typed=${cur:number} kept=''
  ((${#2} <= ${#typed})) || kept=${2%"$typed"}
  cur=$typed
  case $kind in
  words) COMPREPLY=("${lines[@]%%$'\t'*}") ;;
  files) _filedir ;;
  folders) _filedir -d ;;
  programs) compopt -o filenames && mapfile -t COMPREPLY < <(compgen -c -- "$cur") ;;
  pids) _pids ;;
  users) mapfile -t COMPREPLY < <(compgen -u -- "$cur") ;;
  groups) mapfile -t COMPREPLY < <(compgen -g -- "$cur") ;;
  esac
  [[ ${COMPREPLY[*]} != *= ]] || compopt -o nospace
  COMPREPLY=("${COMPREPLY[@]/#/"$kept"}")
} && complete -F _kymo kymo
