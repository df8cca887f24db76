# Its tasks copy what they see into a folder.
variable "out" { type = string }

job "Seen_Job" {
  type = "batch"
  meta = {
    owner       = "job"
    "with-dash" = "${node.class}"
    "dot.and-d" = "x"
    empty       = ""
  }

  group "The_Group" {
    meta { owner = "group" }
    network {
      port "http" { static = 7801 }
      port "web-ui" {
        static = 7802
        to     = 80
      }
    }

    task "environment" {
      driver = "raw_exec"
      config {
        command = "sh"
        args = [
          "-ec", "python3 -c \"$0\" \"$@\" > ${var.out}/draft; mv ${var.out}/draft ${var.out}/environment",
          "import json, os, sys; json.dump(dict(os.environ, ARGUMENTS=' '.join(sys.argv[1:])), sys.stdout)",
          "${NOMAD_TASK_NAME}", "${meta.rack}", "${SEEN_PLAIN}", "${SEEN_FROM_FILE}", "$NOMAD_TASK_NAME",
        ]
      }
      meta { Mixed = "${NOMAD_GROUP_NAME}" }
      env {
        SEEN_PLAIN      = "a b"
        SEEN_EMPTY      = ""
        SEEN_NUMBER     = 1.50
        SEEN_NODE       = "${node.unique.name} ${node.datacenter} ${node.class} ${node.pool} ${node.region} ${attr.kernel.name} ${meta.rack}"
        SEEN_NO_META    = "${meta.none}"
        SEEN_OWN        = "${NOMAD_ALLOC_INDEX} ${NOMAD_PORT_web-ui} ${NOMAD_META_owner}"
        SEEN_OVERRIDDEN = "env"
      }
      template {
        destination = "local/env"
        env         = true
        data        = <<-END
          # A comment.
          SEEN_FROM_FILE=a b  # Another.
          SEEN_OVERRIDDEN=file
          export SEEN_QUOTED = "a\tb\u00e9"'\n'c
          SEEN_NOTHING=
          SEEN_SIGNS=a=$b\n
          SEEN_JSON={{ "<&>\n" | toJSON }}
        END
      }
      resources {
        cpu    = 250
        memory = 200
      }
    }

    task "functions" {
      driver = "raw_exec"
      config {
        command = "sh"
        args    = ["-ec", "cp local/functions ${var.out}/copy; mv ${var.out}/copy ${var.out}/functions"]
      }
      env {
        FULL  = "full"
        EMPTY = ""
      }
      template {
        destination = "local/functions"
        data        = file("functions.tpl")
      }
    }
  }
}
