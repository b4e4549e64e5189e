convoy_require(HEADER hwy/highway.h LIBRARY hwy PACKAGE libhwy-dev)
convoy_component(collective FILE_BY_FILE
                 SOURCES call.cpp group.cpp lockstep.cpp reduce.cpp segment.cpp
                 USES convoy_base ${CONVOY_hwy_LIBRARY})
# SSSE3 lies between SSE4 and the portable target, and would only lengthen the build.
set_source_files_properties(reduce.cpp PROPERTIES COMPILE_DEFINITIONS
                            "HWY_DISABLED_TARGETS=HWY_SSSE3")
