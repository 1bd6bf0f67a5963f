kymo_folder(USES base shm trace PACKAGES libevent_core)
target_compile_definitions(kymo_recorder PUBLIC KYMO_VERSION="${PROJECT_VERSION}")
