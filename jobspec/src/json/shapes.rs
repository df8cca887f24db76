//! What each field of Nomad's API is called in HCL.
//!
//! The lists of fields are words with spaces between. A word is the name in HCL, which is the API's name too once case
//! and underscores are set aside. Where the two differ, the word is `ApiName=hcl_name`.

pub struct Shape {
    /// The field that holds the block's label.
    pub label: &'static str,
    /// Whether the API has these in an object by name, and not in a list.
    pub is_keyed: bool,
    /// Fields whose zero means that they are not set.
    values: &'static str,
    durations: &'static str,
    /// Fields that are pointers in Go, so that their zero is meant.
    pointers: &'static str,
    duration_pointers: &'static str,
    /// Fields that a server sets, or that repeat another.
    ignored: &'static str,
    blocks: &'static [(&'static str, &'static Shape)],
}

pub enum Field {
    Ignored,
    Attribute { name: &'static str, keeps_zero: bool, is_duration: bool },
    Blocks(&'static str, &'static Shape),
}

impl Shape {
    pub fn field(&self, key: &str) -> Option<Field> {
        if find(self.label, key).or(find(self.ignored, key)).is_some() {
            return Some(Field::Ignored);
        }
        let lists = [
            (self.values, false, false),
            (self.durations, false, true),
            (self.pointers, true, false),
            (self.duration_pointers, true, true),
        ];
        let attribute = lists.into_iter().find_map(|(words, keeps_zero, is_duration)| {
            Some(Field::Attribute { name: find(words, key)?, keeps_zero, is_duration })
        });
        attribute
            .or_else(|| self.blocks.iter().find_map(|(words, shape)| Some(Field::Blocks(find(words, key)?, shape))))
    }
}

/// The name in HCL of the API's field `key`.
fn find(words: &'static str, key: &str) -> Option<&'static str> {
    words.split_ascii_whitespace().find_map(|word| {
        let (api, hcl) = word.split_once('=').unwrap_or((word, word));
        let letters = api.bytes().filter(|letter| *letter != b'_').map(|letter| letter.to_ascii_lowercase());
        letters.eq(key.bytes().map(|letter| letter.to_ascii_lowercase())).then_some(hcl)
    })
}

const EMPTY: Shape = Shape {
    label: "",
    is_keyed: false,
    values: "",
    durations: "",
    pointers: "",
    duration_pointers: "",
    ignored: "",
    blocks: &[],
};

const fn values(values: &'static str) -> Shape {
    Shape { values, ..EMPTY }
}

const fn pointers(pointers: &'static str, duration_pointers: &'static str) -> Shape {
    Shape { pointers, duration_pointers, ..EMPTY }
}

pub const JOB: Shape = Shape {
    label: "ID",
    values: "region namespace name type datacenters node_pool meta consul_token vault_token",
    pointers: "priority all_at_once",
    ignored: "Stop ParentID Dispatched DispatchIdempotencyToken Payload ConsulNamespace VaultNamespace NomadTokenID \
              Status StatusDescription Stable Version SubmitTime CreateIndex ModifyIndex JobModifyIndex VersionTag",
    blocks: &[
        CONSTRAINTS,
        AFFINITIES,
        SPREADS,
        UPDATE,
        RESCHEDULE,
        MIGRATE,
        ("TaskGroups=group", &GROUP),
        ("periodic", &PERIODIC),
        ("ParameterizedJob=parameterized", &values("payload meta_required meta_optional")),
        ("multiregion", &MULTIREGION),
        ("ui", &Shape { blocks: &[("Links=link", &values("label url"))], ..values("description") }),
    ],
    ..EMPTY
};

const PERIODIC: Shape = Shape {
    values: "Spec=cron Specs=crons time_zone",
    pointers: "enabled prohibit_overlap",
    ignored: "SpecType",
    ..EMPTY
};

const MULTIREGION: Shape = Shape {
    blocks: &[
        ("strategy", &pointers("max_parallel on_failure", "")),
        ("Regions=region", &Shape { label: "Name", pointers: "count", ..values("datacenters node_pool meta") }),
    ],
    ..EMPTY
};

type Blocks = (&'static str, &'static Shape);

const CONSTRAINTS: Blocks = ("Constraints=constraint", &values("LTarget=attribute Operand=operator RTarget=value"));
const AFFINITIES: Blocks = (
    "Affinities=affinity",
    &Shape { pointers: "weight", ..values("LTarget=attribute Operand=operator RTarget=value") },
);
const SPREADS: Blocks = (
    "Spreads=spread",
    &Shape {
        values: "attribute",
        pointers: "weight",
        // `Percent` is no pointer, but a target is there to have one, so its 0 is meant.
        blocks: &[("SpreadTarget=target", &Shape { label: "Value", ..pointers("percent", "") })],
        ..EMPTY
    },
);
const UPDATE: Blocks = (
    "update",
    &pointers(
        "max_parallel health_check canary auto_revert auto_promote",
        "stagger min_healthy_time healthy_deadline progress_deadline",
    ),
);
const RESCHEDULE: Blocks = (
    "reschedule ReschedulePolicy=reschedule",
    &pointers("attempts delay_function unlimited", "interval delay max_delay"),
);
const MIGRATE: Blocks = ("migrate", &pointers("max_parallel health_check", "min_healthy_time healthy_deadline"));
const RESTART: Blocks = ("RestartPolicy=restart", &pointers("attempts mode render_templates", "interval delay"));
const CONSUL: Blocks = ("consul", &values("namespace cluster partition"));
const SCALING: Blocks = (
    "scaling",
    &Shape {
        values: "policy type",
        pointers: "min max enabled",
        ignored: "ID Namespace Target CreateIndex ModifyIndex",
        ..EMPTY
    },
);

const GROUP: Shape = Shape {
    label: "Name",
    values: "meta prevent_reschedule_on_lost",
    pointers: "count",
    duration_pointers: "shutdown_delay stop_after_client_disconnect max_client_disconnect",
    blocks: &[
        CONSTRAINTS,
        AFFINITIES,
        SPREADS,
        UPDATE,
        RESCHEDULE,
        MIGRATE,
        RESTART,
        NETWORKS,
        SERVICES,
        CONSUL,
        SCALING,
        ("Tasks=task", &TASK),
        ("Volumes=volume", &VOLUME),
        ("disconnect", &pointers("replace reconcile", "lost_after stop_on_client_after")),
        ("ephemeral_disk", &pointers("sticky migrate SizeMB=size", "")),
    ],
    ..EMPTY
};

const VOLUME: Shape = Shape {
    label: "Name",
    is_keyed: true,
    values: "type source read_only sticky access_mode attachment_mode per_alloc",
    blocks: &[("mount_options", &values("fs_type mount_flags"))],
    ..EMPTY
};

const NETWORKS: Blocks = (
    "Networks=network",
    &Shape {
        values: "mode device cidr ip mbits hostname",
        blocks: &[
            ("ReservedPorts=port DynamicPorts=port", &PORT),
            ("dns", &values("servers searches options")),
            ("cni", &values("args")),
        ],
        ..EMPTY
    },
);

const PORT: Shape = Shape { label: "Label", ..values("Value=static to host_network ignore_collision") };

const TASK: Shape = Shape {
    label: "Name",
    values: "driver user config env meta leader kill_signal kind",
    durations: "shutdown_delay",
    duration_pointers: "kill_timeout",
    blocks: &[
        CONSTRAINTS,
        AFFINITIES,
        RESTART,
        SERVICES,
        CONSUL,
        RESOURCES,
        LOGS,
        VOLUME_MOUNTS,
        IDENTITIES,
        ("ScalingPolicies=scaling", &Shape { label: "Type", ..*SCALING.1 }),
        ("lifecycle", &values("hook sidecar")),
        ("Templates=template", &TEMPLATE),
        ("Artifacts=artifact", &ARTIFACT),
        ("vault", &VAULT),
        ("dispatch_payload", &values("file")),
        ("CSIPluginConfig=csi_plugin", &CSI_PLUGIN),
        ("Actions=action", &Shape { label: "Name", ..values("command args") }),
        ("Secrets=secret", &Shape { label: "Name", ..values("provider path config env") }),
        ("schedule", &Shape { blocks: &[("cron", &values("start end timezone"))], ..EMPTY }),
    ],
    ..EMPTY
};

const LOGS: Blocks = ("LogConfig=logs", &pointers("max_files MaxFileSizeMB=max_file_size enabled disabled", ""));
const VOLUME_MOUNTS: Blocks =
    ("VolumeMounts=volume_mount", &pointers("volume destination read_only propagation_mode selinux_label", ""));
const IDENTITIES: Blocks = (
    "identity Identities=identity",
    &Shape { durations: "ttl", ..values("name Audience=aud change_mode change_signal env file filepath service_name") },
);

const RESOURCES: Blocks = (
    "resources",
    &Shape {
        // Pointers too, but a server writes 0 for each that the job did not set.
        values: "cores MemoryMaxMB=memory_max DiskMB=disk SecretsMB=secrets iops",
        pointers: "cpu MemoryMB=memory",
        blocks: &[
            NETWORKS,
            ("Devices=device", &Shape { label: "Name", blocks: &[CONSTRAINTS, AFFINITIES], ..pointers("count", "") }),
            ("numa", &values("affinity devices")),
        ],
        ..EMPTY
    },
);

const TEMPLATE: Shape = Shape {
    values: "SourcePath=source DestPath=destination EmbeddedTmpl=data change_mode change_signal perms \
             LeftDelim=left_delimiter RightDelim=right_delimiter",
    durations: "vault_grace",
    pointers: "once uid gid Envvars=env ErrMissingKey=error_on_missing_key",
    duration_pointers: "splay",
    blocks: &[
        ("change_script", &Shape { values: "command args", ..pointers("fail_on_error", "timeout") }),
        ("wait", &pointers("", "min max")),
    ],
    ..EMPTY
};

const ARTIFACT: Shape = Shape {
    values: "GetterSource=source GetterOptions=options GetterHeaders=headers GetterMode=mode RelativeDest=destination \
             chown",
    pointers: "GetterInsecure=insecure",
    ..EMPTY
};

const VAULT: Shape = Shape {
    values: "policies role namespace cluster change_mode change_signal",
    pointers: "env disable_file allow_token_expiration",
    ..EMPTY
};

const CSI_PLUGIN: Shape = Shape { durations: "health_timeout", ..values("id type mount_dir stage_publish_base_dir") };

const SERVICES: Blocks = (
    "Services=service",
    &Shape {
        values: "name tags canary_tags enable_tag_override PortLabel=port address_mode address meta canary_meta \
                 tagged_addresses TaskName=task on_update provider cluster kind",
        ignored: "ID",
        blocks: &[
            CHECK_RESTART,
            IDENTITIES,
            ("Checks=check", &CHECK),
            ("connect", &CONNECT),
            ("weights", &values("passing warning")),
        ],
        ..EMPTY
    },
);

const CHECK_RESTART: Blocks =
    ("check_restart", &Shape { duration_pointers: "grace", ..values("limit ignore_warnings") });

const CHECK: Shape = Shape {
    values: "name type command args path protocol PortLabel=port expose address_mode advertise initial_status notes \
             tls_server_name tls_skip_verify header method grpc_service grpc_use_tls TaskName=task \
             success_before_passing failures_before_critical failures_before_warning body on_update",
    durations: "interval timeout",
    ignored: "ID",
    blocks: &[CHECK_RESTART],
    ..EMPTY
};

const CONNECT: Shape = Shape {
    values: "native",
    blocks: &[
        ("gateway", &GATEWAY),
        (
            "sidecar_service",
            &Shape { blocks: &[("proxy", &PROXY)], ..values("tags port disable_default_tcp_check meta") },
        ),
        ("sidecar_task", &SIDECAR_TASK),
    ],
    ..EMPTY
};

const SIDECAR_TASK: Shape = Shape {
    values: "name driver user config env meta kill_signal",
    duration_pointers: "kill_timeout shutdown_delay",
    blocks: &[RESOURCES, LOGS, VOLUME_MOUNTS, IDENTITIES],
    ..EMPTY
};

const PROXY: Shape = Shape {
    values: "local_service_address local_service_port config",
    blocks: &[
        ("expose ExposeConfig=expose", &Shape { blocks: &[("path Paths=path", &EXPOSED_PATH)], ..EMPTY }),
        ("upstreams", &UPSTREAM),
        (
            "transparent_proxy",
            &values(
                "uid outbound_port exclude_inbound_ports exclude_outbound_ports exclude_outbound_cidrs exclude_uids \
                 no_dns",
            ),
        ),
    ],
    ..EMPTY
};

const EXPOSED_PATH: Shape = values("path protocol local_path_port listener_port");

const UPSTREAM: Shape = Shape {
    values: "destination_name destination_namespace destination_peer destination_partition destination_type \
             local_bind_port datacenter local_bind_address local_bind_socket_path local_bind_socket_mode config",
    blocks: &[("mesh_gateway", &values("mode"))],
    ..EMPTY
};

const GATEWAY: Shape = Shape {
    blocks: &[
        ("proxy", &GATEWAY_PROXY),
        ("ingress", &Shape { blocks: &[GATEWAY_TLS, ("Listeners=listener", &LISTENER)], ..EMPTY }),
        (
            "terminating",
            &Shape { blocks: &[("Services=service", &values("name ca_file cert_file key_file sni"))], ..EMPTY },
        ),
        ("mesh", &EMPTY),
    ],
    ..EMPTY
};

const GATEWAY_PROXY: Shape = Shape {
    values: "envoy_gateway_bind_tagged_addresses envoy_gateway_no_default_bind envoy_dns_discovery_type config",
    duration_pointers: "connect_timeout",
    blocks: &[("envoy_gateway_bind_addresses", &Shape { label: "Name", is_keyed: true, ..values("address port") })],
    ..EMPTY
};

const GATEWAY_TLS: Blocks = (
    "tls",
    &Shape {
        blocks: &[("sds", &values("cluster_name cert_resource"))],
        ..values("enabled tls_min_version tls_max_version cipher_suites")
    },
);

const LISTENER: Shape = Shape { blocks: &[("Services=service", &INGRESS_SERVICE)], ..values("port protocol") };

const INGRESS_SERVICE: Shape = Shape {
    values: "name hosts",
    pointers: "max_connections max_pending_requests max_concurrent_requests",
    blocks: &[GATEWAY_TLS, ("request_headers response_headers", &values("add set remove"))],
    ..EMPTY
};
