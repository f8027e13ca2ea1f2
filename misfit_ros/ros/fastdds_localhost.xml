<?xml version="1.0" encoding="UTF-8"?>
<!-- The variant of fastdds.xml for localhost-only discovery. ROS then adds its own UDP transport, so none is listed. -->
<profiles xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <transport_descriptors>
    <transport_descriptor>
      <transport_id>large_shared_memory</transport_id>
      <type>SHM</type>
      <segment_size>52000000</segment_size>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="misfit_ros" is_default_profile="true">
    <rtps>
      <builtin>
        <discovery_config>
          <!-- With the default 3 s, missing the first announcements delays discovery by that long. -->
          <leaseAnnouncement><sec>0</sec><nanosec>500000000</nanosec></leaseAnnouncement>
        </discovery_config>
      </builtin>
      <userTransports>
        <transport_id>large_shared_memory</transport_id>
      </userTransports>
      <useBuiltinTransports>false</useBuiltinTransports>
    </rtps>
  </participant>
  <!-- ROS uses these two profiles' values only if RMW_FASTRTPS_USE_QOS_FROM_XML is 1. All but one are its defaults. -->
  <data_writer profile_name="misfit_ros_writer" is_default_profile="true">
    <qos><data_sharing><kind>OFF</kind></data_sharing></qos>
    <historyMemoryPolicy>PREALLOCATED_WITH_REALLOC</historyMemoryPolicy>
  </data_writer>
  <data_reader profile_name="misfit_ros_reader" is_default_profile="true">
    <qos><data_sharing><kind>OFF</kind></data_sharing></qos>
    <!-- The default policy never frees a buffer, so memory would grow with the longest backlog of images so far. -->
    <historyMemoryPolicy>DYNAMIC</historyMemoryPolicy>
  </data_reader>
</profiles>
