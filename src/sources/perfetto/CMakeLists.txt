include(${PROJECT_SOURCE_DIR}/cmake/Protobuf.cmake)
kymo_folder(USES recorder shm)
kymo_protobuf(kymo_perfetto)
