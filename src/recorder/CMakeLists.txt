kymo_folder(USES base trace PACKAGES libevent_core)
target_compile_definitions(kymo_recorder PUBLIC KYMO_VERSION="${PROJECT_VERSION}")
