convoy_component(launch_cluster
  SOURCES codec.cpp control.cpp rendezvous.cpp status.cpp store_client.cpp
  USES convoy_launch_output convoy_report)
