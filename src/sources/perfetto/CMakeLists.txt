include(${PROJECT_SOURCE_DIR}/cmake/Protobuf.cmake)
kymo_folder(USES recorder shm PACKAGES libpcre2-8)
kymo_protobuf(kymo_perfetto)
