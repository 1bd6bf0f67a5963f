# One static library per folder of src/, and the rule that folders depend downward only.

# The layers, lowest first.
set(KYMO_LAYERS "base|shm" "trace|image|sdk" "recorder|analysis" "sources/.*" "serve|import" "cli")

# Adds each folder that matches one of the patterns and has a CMakeLists.txt.
function(kymo_add_folders)
    foreach(pattern IN LISTS ARGN)
        file(GLOB lists CONFIGURE_DEPENDS ${pattern}/CMakeLists.txt)
        foreach(list IN LISTS lists)
            get_filename_component(folder ${list} DIRECTORY)
            add_subdirectory(${folder})
        endforeach()
    endforeach()
endfunction()

function(kymo_layer_of folder out)
    set(layer 0)
    foreach(pattern IN LISTS KYMO_LAYERS)
        if(folder MATCHES "^(${pattern})$")
            set(${out} ${layer} PARENT_SCOPE)
            return()
        endif()
        math(EXPR layer "${layer} + 1")
    endforeach()
    message(FATAL_ERROR "src/${folder} is in no layer; add it to KYMO_LAYERS")
endfunction()

# kymo_folder([USES folder...] [PACKAGES pkg-config-name...] [EXCLUDE regex])
#
# Builds the C files under the current folder as kymo_<last part of its name>. Code includes
# "folder/file.h", and sees only its own folder and what USES brings in.
function(kymo_folder)
    cmake_parse_arguments(arg "" "EXCLUDE" "USES;PACKAGES" ${ARGN})
    file(RELATIVE_PATH folder ${PROJECT_SOURCE_DIR}/src ${CMAKE_CURRENT_SOURCE_DIR})
    get_filename_component(name ${folder} NAME)
    set(target kymo_${name})

    file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
    if(arg_EXCLUDE)
        list(FILTER sources EXCLUDE REGEX ${arg_EXCLUDE})
    endif()
    add_library(${target} STATIC ${sources})
    kymo_harden(${target})

    set(view ${PROJECT_BINARY_DIR}/headers/${name})
    get_filename_component(parent ${view}/${folder} DIRECTORY)
    file(MAKE_DIRECTORY ${parent})
    file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${view}/${folder} SYMBOLIC)
    target_include_directories(${target} PUBLIC ${view})

    kymo_layer_of(${folder} layer)
    foreach(used IN LISTS arg_USES)
        kymo_layer_of(${used} used_layer)
        if(used_layer GREATER layer)
            message(FATAL_ERROR "src/${folder} may not use src/${used}, which is above it")
        endif()
        get_filename_component(used_name ${used} NAME)
        target_link_libraries(${target} PUBLIC kymo_${used_name})
    endforeach()

    foreach(package IN LISTS arg_PACKAGES)
        pkg_check_modules(${package} REQUIRED IMPORTED_TARGET GLOBAL ${package})
        target_link_libraries(${target} PUBLIC PkgConfig::${package})
    endforeach()
endfunction()
