variable "folder" { type = string }
variable "copies" { default = 1 }

locals {
  journal = "${var.folder}/journal"
}

job "shop" {
  datacenters = ["east"]
  meta { owner = "sales" }
  update { min_healthy_time = "200ms" }
  constraint {
    attribute = "${meta.rack}"
    value     = "r7"
  }

  group "front" {
    count = var.copies
    network {
      port "web-ui" {}
    }
    service {
      port = "web-ui"
      tags = ["copy-${NOMAD_ALLOC_INDEX}", "on-${node.unique.name}"]
    }
    task "server" {
      driver = "raw_exec"
      config {
        command = "serve.sh"
        args    = ["${NOMAD_PORT_web-ui}"]
      }
      template {
        destination = "${NOMAD_TASK_DIR}/serve.sh"
        data        = <<-EOT
          #!/bin/sh
          echo "$NOMAD_ALLOC_NAME $NOMAD_ALLOC_ID $1 $NOMAD_PORT_web_ui rack={{ env "meta.rack" }}" >> ${local.journal}
          exec sleep 600
        EOT
      }
    }
  }

  group "Back_End" {
    meta { tier = "back-${NOMAD_ALLOC_INDEX}-${meta.rack}" }
    task "worker" {
      driver = "raw_exec"
      template {
        destination = "../alloc/data/services"
        change_mode = "noop"
        data        = "{{ range nomadServices }}{{ .Name }} {{ .Tags }}{{ end }}"
      }
      env {
        WHERE = "${attr.kernel.name} ${meta.rack} ${node.unique.name} ${NOMAD_DC} ${node.class}"
        TOOLS = "${PATH}"
      }
      config {
        command = "/bin/sh"
        args = ["-c", <<-EOT
          trap 'echo interrupted >> ${local.journal}; exit' INT
          test -d "$NOMAD_SECRETS_DIR" -a -d "$NOMAD_TASK_DIR" -a -d tmp -a "$TOOLS" = "$PATH" || exit
          echo $NOMAD_GROUP_NAME $WHERE $NOMAD_META_OWNER/$NOMAD_META_tier $NOMAD_MEMORY_LIMIT $(ls "$NOMAD_ALLOC_DIR") >> ${local.journal}
          sleep 600
        EOT
        ]
      }
    }
  }
}
