include(${PROJECT_SOURCE_DIR}/cmake/Protobuf.cmake)
kymo_folder(USES sources/bpf sources/ftrace sources/perf sources/perfetto sources/procfs
                 sources/sched sources/spans)
kymo_protobuf(kymo_serve)
