# The command uses every other folder that was built.
file(GLOB lists RELATIVE ${PROJECT_SOURCE_DIR}/src CONFIGURE_DEPENDS
     ${PROJECT_SOURCE_DIR}/src/*/CMakeLists.txt ${PROJECT_SOURCE_DIR}/src/sources/*/CMakeLists.txt)
list(TRANSFORM lists REPLACE "/CMakeLists.txt$" "" OUTPUT_VARIABLE folders)
list(REMOVE_ITEM folders cli sdk)
kymo_folder(USES ${folders} EXCLUDE "/(main|allocations)\\.c$")

# Writes FOLDER.list, with an ENTRY(NAME) for each FOLDER/NAME.c.
function(kymo_list_files folder)
    file(GLOB names RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/${folder} CONFIGURE_DEPENDS ${folder}/*.c)
    list(TRANSFORM names REPLACE "^(.*)\\.c$" "ENTRY(\\1)\n")
    string(JOIN "" content ${names})
    file(CONFIGURE OUTPUT ${folder}.list CONTENT "${content}")
endfunction()
kymo_list_files(commands)
kymo_list_files(sources)
target_include_directories(kymo_cli PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

add_executable(kymo_command main.c allocations.c)
set_target_properties(kymo_command PROPERTIES OUTPUT_NAME kymo)
target_link_libraries(kymo_command PRIVATE kymo_cli)
kymo_harden(kymo_command)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS allocations.c)
file(STRINGS allocations.c wrapped REGEX "^WRAP")
list(TRANSFORM wrapped REPLACE "^WRAP\\(([a-z_]+),.*" "LINKER:--wrap=\\1")
target_link_options(kymo_command PRIVATE ${wrapped})
install(TARGETS kymo_command COMPONENT recorder)
