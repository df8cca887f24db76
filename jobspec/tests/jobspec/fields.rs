//! Which field of Nomad's API is which of the manifest's, written down apart from the code that maps them.
//!
//! A row is `THEIRS OURS FORM`, where a slash leads into an object. The form is the name of another shape, or says how the
//! value is spelled. After `=` is the value that the manifest leaves out. `-` is a field that another row or test covers.

pub const SHAPES: [(&str, &str); 21] = [
    (
        "job",
        "ID metadata/name name; Name -; Namespace metadata/namespace same; Type spec/type same=service;
         Priority spec/priority same; NodePool spec/nodePool same; Datacenters spec/constraints/0/values same;
         Meta spec/meta same; Constraints spec wishes; Affinities spec/affinities affinity; Spreads spec/spreads spread;
         Periodic/Spec spec/periodic/cron same; Periodic/Specs spec/periodic/crons same; Periodic/SpecType -;
         Periodic/TimeZone spec/periodic/timeZone same; Periodic/ProhibitOverlap spec/periodic/prohibitOverlap same;
         ParameterizedJob/Payload spec/parameterized/payload same; ParameterizedJob/MetaRequired spec/parameterized/metaRequired same;
         ParameterizedJob/MetaOptional spec/parameterized/metaOptional same; TaskGroups spec/groups group",
    ),
    ("affinity", "LTarget key label; Operand operator operator; RTarget values/0 same; Weight weight same=50"),
    ("spread", "Attribute key label; Weight weight same=50; SpreadTarget targets target"),
    ("target", "Value value same; Percent percent same"),
    (
        "group",
        "Name name name; Count count same; Meta meta same; Constraints . wishes; Affinities affinities affinity;
         Spreads spreads spread; Networks/0/Mode network/mode same=host; Networks/0/Hostname network/hostname same;
         Networks/0/DNS/Servers network/dns/servers same; Networks/0/DNS/Searches network/dns/searches same;
         Networks/0/DNS/Options network/dns/options same; Networks/0/CNI/Args network/cni/args same;
         Networks/0/ReservedPorts ports port; Networks/0/DynamicPorts ports port; Volumes volumes volume;
         EphemeralDisk/Sticky ephemeralDisk/sticky same; RestartPolicy restart restart;
         ReschedulePolicy/Attempts reschedule/attempts same; ReschedulePolicy/Unlimited -;
         ReschedulePolicy/Delay reschedule/delay duration; ReschedulePolicy/MaxDelay reschedule/maxDelay duration;
         Update update update; Disconnect/LostAfter disconnect/lostAfter duration; Disconnect/Replace disconnect/replace same;
         Disconnect/StopOnClientAfter disconnect/stopOnClientAfter duration; Services services service; Tasks tasks task",
    ),
    ("port", "Label name same; Value static same; To to same; HostNetwork hostNetwork same"),
    ("volume", "Name name same; Type type same; Source source same; ReadOnly readOnly same; PerAlloc perAlloc same"),
    ("restart", "Attempts attempts same; Interval interval duration; Delay delay duration; Mode mode same=fail"),
    (
        "update",
        "MaxParallel maxParallel same; Canary canary same; AutoPromote autoPromote same; AutoRevert autoRevert same;
         MinHealthyTime minHealthyTime duration; HealthyDeadline healthyDeadline duration; ProgressDeadline progressDeadline duration",
    ),
    (
        "service",
        "Name name name; PortLabel port same; TaskName task same; AddressMode addressMode same; Tags tags same;
         CanaryTags canaryTags same; CheckRestart checkRestart checkRestart; Checks checks check",
    ),
    ("checkRestart", "Limit limit same; Grace grace duration"),
    (
        "check",
        "Name name same; Type type same; PortLabel port same; AddressMode addressMode same; Protocol tls present;
         GRPCUseTLS tls present; TLSServerName tls/serverName same; TLSSkipVerify tls/skipVerify same; Method method same;
         Path path same; Body body same; Header header header; GRPCService grpcService same; Command command same; Args args same;
         TaskName task same; Interval interval duration=10s; Timeout timeout duration=2s; CheckRestart checkRestart checkRestart;
         SuccessBeforePassing successBeforePassing same; FailuresBeforeCritical failuresBeforeCritical same",
    ),
    (
        "task",
        "Name name same; Driver driver same; User user same; Leader leader same; Config config config; Env env among; Meta meta same;
         Lifecycle/Hook lifecycle/hook same; Lifecycle/Sidecar lifecycle/sidecar same; KillSignal killSignal same;
         KillTimeout killTimeout duration; ShutdownDelay shutdownDelay duration; Resources resources resources;
         RestartPolicy restart restart; LogConfig/MaxFiles logs/maxFiles same; LogConfig/MaxFileSizeMB logs/maxFileSize mebibytes;
         Identity/Env identity/env same; Identity/TTL identity/ttl duration; VolumeMounts volumeMounts volumeMount;
         Artifacts artifacts artifact; Templates templates template; DispatchPayload/File dispatchPayload/file same;
         CSIPluginConfig/ID csiPlugin/id same; CSIPluginConfig/Type csiPlugin/type same; CSIPluginConfig/MountDir csiPlugin/mountDir same",
    ),
    (
        "resources",
        "CPU cpu megahertz; Cores cores same; MemoryMB memory mebibytes; MemoryMaxMB memoryMax mebibytes; Devices devices device",
    ),
    ("device", "Name name same; Count count same"),
    ("volumeMount", "Volume volume same; Destination destination same; ReadOnly readOnly same"),
    (
        "artifact",
        "GetterSource source same; RelativeDest destination same; GetterMode mode same; Chown writable same;
         GetterOptions options same; GetterHeaders headers same",
    ),
    (
        "template",
        "EmbeddedTmpl data same; SourcePath source same; DestPath destination same; Envvars env same; Splay -;
         ChangeMode changeMode same=restart; ChangeSignal changeSignal same; Perms perms octal=644; Uid uid same; Gid gid same;
         LeftDelim leftDelimiter same={{; RightDelim rightDelimiter same=}}; ErrMissingKey errorOnMissingKey same=true;
         ChangeScript/Command changeScript/command same; ChangeScript/Args changeScript/args same;
         ChangeScript/Timeout changeScript/timeout duration; ChangeScript/FailOnError changeScript/failOnError same",
    ),
    (
        "config",
        "command command same; args args same; work_dir workDir same; jar_path jarPath same; class class same;
         class_path classPath same; jvm_options jvmOptions same; image_path imagePath same; drive_interface driveInterface same;
         emulator emulator same; machine_type machineType same; accelerator accelerator same; port_map -;
         graceful_shutdown gracefulShutdown same; image image same; load load same; force_pull forcePull same; auth/0 auth same;
         entrypoint entrypoint same; ports ports same; network_mode networkMode same; network_aliases networkAliases same;
         hostname hostname same; ipv4_address ipv4Address same; ipv6_address ipv6Address same; mac_address macAddress same;
         dns_servers dnsServers same; dns_search_domains dnsSearchDomains same; dns_options dnsOptions same;
         extra_hosts extraHosts same; volumes volumes same; privileged privileged same; cap_add capAdd same; cap_drop capDrop same;
         security_opt securityOpt same; group_add groupAdd same; readonly_rootfs readonlyRootfs same; init init same;
         interactive interactive same; tty tty same; pid_mode pidMode same; ipc_mode ipcMode same; uts_mode utsMode same;
         userns_mode usernsMode same; cgroupns cgroupns same; runtime runtime same; oom_score_adj oomScoreAdj same;
         pids_limit pidsLimit same; shm_size shmSize bytes; cpu_hard_limit cpuHardLimit same=true; labels/0 labels same;
         ulimit/0 ulimit same; sysctl/0 sysctl same; logging/0/type logging/type same; logging/0/config/0 logging/config same;
         devices devices hostDevice; mount mounts mount",
    ),
    ("hostDevice", "host_path hostPath same; container_path containerPath same; cgroup_permissions cgroupPermissions same"),
    (
        "mount",
        "type type same; source source same; target target same; readonly readonly same; tmpfs_options/0/size size bytes;
         bind_options/0/propagation propagation same; volume_options/0/driver_config/0/name driver same;
         volume_options/0/driver_config/0/options/0 options same",
    ),
];
