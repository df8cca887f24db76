# A service with most of what a group and a task can have.
job "Shop_Front" {
  name        = "shop"
  namespace   = "retail"
  type        = "service"
  priority    = 70
  datacenters = ["east", "west"]
  node_pool   = "edge"
  meta { owner = "sales" }

  constraint {
    attribute = "${attr.kernel.name}"
    value     = "linux"
  }
  constraint {
    distinct_property = "${meta.rack}"
    value             = 2
  }
  affinity {
    attribute = "${node.class}"
    operator  = "!="
    value     = "slow"
    weight    = -30
  }
  spread {
    attribute = "${node.datacenter}"
    weight    = 80
    target "east" { percent = 70 }
    target "west" { percent = 30 }
  }

  group "web" {
    count = 4
    meta { tier = "front" }
    constraint {
      attribute = "${attr.cpu.numcores}"
      operator  = ">="
      value     = 2
    }
    constraint {
      attribute = "${meta.zone}"
      regexp    = "^eu-"
    }
    constraint { distinct_hosts = true }
    affinity {
      attribute = "${meta.disk}"
      value     = "ssd"
    }
    spread { attribute = "${meta.row}" }

    network {
      mode     = "cni/storage"
      hostname = "web-${NOMAD_ALLOC_INDEX}"
      port "admin" {
        static       = 9000
        to           = 90
        host_network = "private"
      }
      port "http" { to = 8080 }
      dns {
        servers  = ["10.0.0.2"]
        searches = ["shop.test"]
        options  = ["ndots:2"]
      }
      cni {
        args = { team = "sales" }
      }
    }
    volume "uploads" {
      type      = "csi"
      source    = "uploads"
      read_only = true
      per_alloc = true
    }
    ephemeral_disk { sticky = true }
    restart {
      attempts = 5
      interval = "10m"
      delay    = "2s"
      mode     = "delay"
    }
    reschedule {
      attempts  = 7
      unlimited = false
      delay     = "20s"
      max_delay = "15m"
    }
    update {
      max_parallel      = 2
      canary            = 1
      auto_promote      = true
      auto_revert       = true
      min_healthy_time  = "1m30s"
      healthy_deadline  = "4m"
      progress_deadline = "20m"
    }
    disconnect {
      lost_after           = "2h"
      replace              = false
      stop_on_client_after = "1h"
    }

    service {
      name         = "storefront"
      port         = "http"
      task         = "logs"
      address_mode = "alloc"
      tags         = ["v1", "traefik.http.services.shop.loadbalancer.server.port=${NOMAD_PORT_http}"]
      canary_tags  = ["next"]
      check_restart {
        limit = 3
        grace = "45s"
      }
      check {
        name            = "ready"
        type            = "http"
        port            = "admin"
        address_mode    = "alloc"
        protocol        = "https"
        tls_server_name = "shop.test"
        tls_skip_verify = true
        method          = "POST"
        path            = "/ready?deep=1"
        body            = "{}"
        header { Accept = ["text/plain", "text/html"] }
        interval                 = "3s"
        timeout                  = "1500ms"
        success_before_passing   = 2
        failures_before_critical = 4
      }
      check {
        type         = "grpc"
        grpc_service = "shop.Cart"
        grpc_use_tls = true
        interval     = "10s"
        timeout      = "2s"
        check_restart { limit = 9 }
      }
      check {
        type     = "script"
        task     = "app"
        command  = "/bin/check"
        args     = ["--quick"]
        interval = "1m"
        timeout  = "5s"
      }
    }

    task "app" {
      driver         = "exec"
      user           = "shop"
      leader         = true
      kill_signal    = "SIGQUIT"
      kill_timeout   = "25s"
      shutdown_delay = "3s"
      config {
        command  = "local/shop"
        args     = ["--listen", ":${NOMAD_PORT_http}", "--node", "${node.unique.name}", 7, true]
        work_dir = "/local"
      }
      env {
        MODE    = "live"
        WORKERS = 8
        KERNEL  = "${attr.kernel.name}"
      }
      meta { role = "server" }
      resources {
        cpu        = 750
        memory     = 512
        memory_max = 1024
        device "nvidia/gpu" { count = 2 }
      }
      restart {
        attempts = 1
        interval = "1h"
        delay    = "4s"
        mode     = "fail"
      }
      logs {
        max_files     = 3
        max_file_size = 20
      }
      identity {
        env = true
        ttl = "30m"
      }
      volume_mount {
        volume      = "uploads"
        destination = "/srv/uploads"
        read_only   = true
      }
      artifact {
        source      = "https://files.test/shop.zip"
        destination = "local/shop"
        mode        = "file"
        chown       = true
        options {
          checksum = "md5:d41d8cd98f00b204e9800998ecf8427e"
          archive  = "zip"
        }
        headers { Key = "open" }
      }
      template {
        destination          = "local/shop.conf"
        change_mode          = "signal"
        change_signal        = "SIGHUP"
        perms                = "0640"
        uid                  = 1000
        gid                  = 1001
        left_delimiter       = "[["
        right_delimiter      = "]]"
        error_on_missing_key = true
        data                 = <<-EOT
          [[ range nomadService "db" ]]
            server [[ .Address ]]:[[ .Port ]]
          [[ end ]]
        EOT
      }
      template {
        destination = "secrets/env"
        env         = true
        data        = "KEY={{ with nomadVar \"nomad/jobs/shop\" }}{{ .key }}{{ end }}"
      }
      template {
        source      = "local/routes.tpl"
        destination = "local/routes"
        change_mode = "script"
        change_script {
          command       = "/bin/reload"
          args          = ["routes"]
          timeout       = "20s"
          fail_on_error = true
        }
      }
    }

    task "logs" {
      driver = "java"
      lifecycle {
        hook    = "poststart"
        sidecar = true
      }
      config {
        jar_path    = "local/ship.jar"
        class       = "Ship"
        class_path  = "local/lib"
        jvm_options = ["-Xmx64m"]
      }
      resources { cores = 2 }
    }
  }
}
