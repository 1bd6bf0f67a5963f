# What is installed beside the kymo command: man pages, completion, the manual and the service.
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME recorder)
install(FILES kymo.bash DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions RENAME kymo)
install(FILES kymo.zsh DESTINATION ${CMAKE_INSTALL_DATADIR}/zsh/site-functions RENAME _kymo)
install(FILES kymo.service DESTINATION lib/systemd/system)
install(FILES ../README.md ../CHANGELOG.md TYPE DOC)
install(DIRECTORY ../docs TYPE DOC)
install(FILES kymo.h.3 DESTINATION ${CMAKE_INSTALL_MANDIR}/man3)

# The pages come from a program of this build. Sanitized ones do not start on every kernel.
if(KYMO_SANITIZE OR (CMAKE_CROSSCOMPILING AND NOT CMAKE_CROSSCOMPILING_EMULATOR))
    message(STATUS "Leaving out the commands' man pages: this build cannot run its own programs")
    return()
endif()

string(TIMESTAMP date %Y-%m-%d UTC)
add_executable(kymo-manual manual.c)
target_compile_definitions(kymo-manual PRIVATE KYMO_MANUAL_DATE="${date}")
target_link_libraries(kymo-manual PRIVATE kymo_cli)
set(pages ${PROJECT_BINARY_DIR}/man/man1)
add_custom_command(
    OUTPUT ${pages}/kymo.1
    COMMAND ${CMAKE_COMMAND} -E rm -rf ${pages}
    COMMAND ${CMAKE_COMMAND} -E make_directory ${pages}
    COMMAND kymo-manual ${pages}
    DEPENDS kymo-manual
    VERBATIM)
add_custom_target(kymo-man ALL DEPENDS ${pages}/kymo.1)
install(DIRECTORY ${pages} TYPE MAN)

# Only scripts/package wants this. As a target, it is linted and gets the project's warnings.
add_executable(kymo-launcher EXCLUDE_FROM_ALL launcher.c)
kymo_harden(kymo-launcher)
target_link_options(kymo-launcher PRIVATE -static-pie)
set_target_properties(kymo-launcher PROPERTIES POSITION_INDEPENDENT_CODE ON)
