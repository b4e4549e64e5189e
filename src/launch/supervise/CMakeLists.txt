# The fork server's Python files become a zip archive in the binary, so it needs no other file.
file(GLOB_RECURSE python_files RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/python CONFIGURE_DEPENDS python/*.py)
foreach(file ${python_files})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS python/${file})
endforeach()
set(zip ${CMAKE_CURRENT_BINARY_DIR}/python.zip)
execute_process(COMMAND ${CMAKE_COMMAND} -E tar cf ${zip} --format=zip --mtime=2000-01-01 ${python_files}
                WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/python COMMAND_ERROR_IS_FATAL ANY)
file(READ ${zip} archive HEX)
string(REGEX REPLACE "(..)" "\\\\x\\1" archive "${archive}")
configure_file(python_archive.cpp.in python_archive.cpp @ONLY)

convoy_component(launch_supervise
  SOURCES asked_saves.cpp chaos.cpp fork_server.cpp health_check.cpp live_workers.cpp
          lone_replacer.cpp python_command.cpp supervisor.cpp unused_flags.cpp watchdog.cpp
  USES convoy_launch_inspect convoy_launch_options convoy_launch_record convoy_launch_snapshots)
target_sources(convoy_launch_supervise PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/python_archive.cpp)
set_source_files_properties(${CMAKE_CURRENT_BINARY_DIR}/python_archive.cpp
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
