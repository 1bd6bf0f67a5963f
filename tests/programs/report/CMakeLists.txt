add_executable(report-causes causes.c)
kymo_make_plain(report-causes kymo::kymo Threads::Threads)
target_link_options(report-causes PRIVATE -Wl,--build-id)
