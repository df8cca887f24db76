# Docker's options, on every node.
job "agents" {
  type = "system"

  group "storage" {
    network {
      port "metrics" { to = 9100 }
    }
    task "plugin" {
      driver = "docker"
      csi_plugin {
        id        = "disks"
        type      = "monolith"
        mount_dir = "/run/csi"
      }
      config {
        image      = "registry.test/disks:1.2"
        load       = "disks.tar"
        force_pull = true
        auth {
          username = "reader"
          password = "open"
        }
        entrypoint         = ["/bin/tini", "--"]
        command            = "serve"
        args               = ["--verbose"]
        work_dir           = "/srv"
        ports              = ["metrics"]
        network_mode       = "backplane"
        network_aliases    = ["disks"]
        hostname           = "${attr.unique.hostname}"
        ipv4_address       = "10.9.0.2"
        ipv6_address       = "fd00::2"
        mac_address        = "02:00:00:00:00:02"
        dns_servers        = ["10.9.0.1"]
        dns_search_domains = ["test"]
        dns_options        = ["rotate"]
        extra_hosts        = ["array:10.9.0.9"]
        volumes            = ["local/conf:/etc/disks:ro", "/dev:/dev:rshared"]
        privileged         = true
        cap_add            = ["sys_admin"]
        cap_drop           = ["mknod"]
        security_opt       = ["no-new-privileges"]
        group_add          = ["disk"]
        readonly_rootfs    = true
        init               = true
        interactive        = true
        tty                = true
        pid_mode           = "host"
        ipc_mode           = "host"
        uts_mode           = "host"
        userns_mode        = "host"
        cgroupns           = "private"
        runtime            = "runc"
        oom_score_adj      = 100
        pids_limit         = 64
        shm_size           = 134217728
        cpu_hard_limit     = true
        labels { team = "storage" }
        ulimit { nofile = "1024:4096" }
        sysctl = { "net.core.somaxconn" = 4096 }
        logging {
          type = "journald"
          config { tag = "disks" }
        }
        devices = [{ host_path = "/dev/fuse", container_path = "/dev/f", cgroup_permissions = "rw" }]
        mount {
          type     = "bind"
          source   = "/mnt"
          target   = "/host"
          readonly = true
          bind_options { propagation = "rslave" }
        }
        mount {
          type   = "tmpfs"
          target = "/run"
          tmpfs_options { size = 1048576 }
        }
        mount {
          type   = "volume"
          source = "cache"
          target = "/cache"
          volume_options {
            driver_config {
              name = "nfs"
              options { share = "cache" }
            }
          }
        }
      }
    }
  }
}
