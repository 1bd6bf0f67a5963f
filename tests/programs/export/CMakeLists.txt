add_executable(export-shop shop.c)
target_compile_options(export-shop PRIVATE -fno-optimize-sibling-calls)
kymo_make_plain(export-shop kymo::kymo Threads::Threads)
