add_executable(convoy_cli
  arguments.cpp checkpoint_commands.cpp doctor.cpp doctor_machine.cpp doctor_services.cpp
  job_commands.cpp main.cpp meter.cpp node_requests.cpp report_command.cpp serve_command.cpp
  status_view.cpp table_export_command.cpp)
convoy_compile_by_folder(convoy_cli)
set_target_properties(convoy_cli PROPERTIES OUTPUT_NAME convoy)
target_compile_definitions(convoy_cli PRIVATE CONVOY_VERSION="${PROJECT_VERSION}")
target_link_libraries(convoy_cli PRIVATE convoy_launch_ssh convoy_ps convoy_report)
if(CONVOY_PORTABLE OR CONVOY_STATIC_CURL)
  target_link_options(convoy_cli PRIVATE -static-libstdc++ -static-libgcc -s)
endif()

if(SKBUILD)
  install(TARGETS convoy_cli DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT python)
else()
  install(TARGETS convoy_cli DESTINATION bin COMPONENT launcher)
endif()
