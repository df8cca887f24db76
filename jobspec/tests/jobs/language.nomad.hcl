# Puts the result of each feature of the language into the job, to be compared with what Nomad makes of it.

variable "replicas" {
  description = "Text that has to become a number."
  type        = number
  default     = "2"

  validation {
    condition     = var.replicas > 0 && var.replicas < 10
    error_message = "There must be from 1 to 9 replicas."
  }
}

variable zones { // A label needs no quotes.
  type    = set(string)
  default = ["west", "east", "west", 1]
}

variable "limits" {
  type    = map(number)
  default = { soft = "10", hard = 20 }
}

variable "owner" {
  type    = object({ name = string, admin = bool, tags = list(string) })
  default = { name = 7, admin = "true", tags = [1, true], dropped = "not in the type" }
}

variable "pair" {
  type    = tuple([string, number])
  default = [1, "2"]
}

variable "nothing" {
  type    = string
  default = null
}

variables {
  greeting = "hello"
  workers  = [{ name = "a", ports = [80, 81] }, { name = "b", ports = [90] }]
}

locals {
  loud = "${local.sentence}!" /* It comes before the local that it needs. */
}

locals {
  sentence = "${var.greeting}, ${var["owner"].name}"
  by_name  = { for worker in var.workers : worker.name => worker.ports }
}

job "language" {
  type = "batch"

  meta = {
    "dotted.key"     = "quoted"
    (upper("key"))   = "computed"
    "${var.greeting}" = "interpolated"
    colon : "for equals", comma = "on one line"
    3    = "a number"
    null = "a keyword"
  }

  group "values" {
    count = var.replicas

    meta { one_line = true }

    task "variables" {
      driver = "raw_exec"
      config {
        command = "/bin/true"
        args    = var.nothing
      }
      env {
        REPLICAS = jsonencode(var.replicas)
        ZONES    = jsonencode(var.zones)
        LIMITS   = jsonencode(var.limits)
        OWNER    = jsonencode(var.owner)
        PAIR     = jsonencode(var.pair)
        LOCAL    = local.loud
        INDEXED  = local["by_name"]["a"][1]
      }
    }

    task "operators" {
      driver = "raw_exec"
      config {
        command = "/bin/true"
      }
      env {
        PRECEDENCE  = 1 + 2 * 3 - 4 / 2
        FROM_LEFT   = "${10 - 2 - 3} ${100 / 10 / 5} ${7 % 4 * 2}"
        SIGNS       = "${-1 - -2} ${-7 % 3} ${5.5 % 2} ${5 % 0}"
        DECIMALS    = "${0.1 + 0.2} ${1.1 * 100} ${10 / 4} ${1.10} ${1e3} ${1e-7} ${007}"
        LARGE       = "${9007199254740993 + 2} ${1e21}"
        LOGIC       = "${true || false && false} ${!true == false} ${1 + 1 < 3 == true}"
        COMPARISONS = "${1 <= 1} ${2 >= 3} ${"10" > "9"} ${1 != 2}"
        CONVERTED   = "${"1" + 1} ${"true" && true}"
        EQUALITY    = "${1 == "1"} ${[1] == [1]} ${{ a = 1 } == { a = 1 }} ${var.nothing == null} ${var.owner.tags == ["1", "true"]}"
        CONDITIONS  = jsonencode([true ? 1 : "a", false ? 1 : true ? 2 : 3, true ? [1] : ["a", "b"], true ? { a = 1 } : { b = "x" }])
        NOT_CHOSEN  = true ? "fine" : var.workers[9].name
        LINES = (
          var.replicas > 1
          ? "many" # A comment may come between.
          : "one"
        )
      }
    }

    task "collections" {
      driver = "raw_exec"
      config {
        command = "/bin/true"
        args    = [for at, zone in ["a", "b", "c"] : "${at}=${zone}" if zone != "b"]
      }
      env {
        GROUPED   = jsonencode({ for at, letter in ["a", "b", "a"] : letter => at... })
        SORTED    = jsonencode([for key, value in { b = 1, a = 2 } : "${key}${value}"])
        SET_KEYS  = jsonencode([for key, value in var.zones : key])
        NESTED    = jsonencode([for worker in var.workers : [for port in worker.ports : "${worker.name}:${port}"]])
        SPLAT     = jsonencode(var.workers[*].ports[0])
        OLD_SPLAT = jsonencode(var.workers.*.ports[0])
        ODD_SPLAT = jsonencode([var.greeting[*], null[*]])
        OLD_INDEX = var.workers.1.name
        TEXT_KEY  = [10, 20]["1"]
        EXPANDED  = max(1, [5, 3]...)
      }
    }

    task "templates" {
      driver = "raw_exec"
      config {
        command = "/bin/true"
      }
      env {
        ESCAPES = "\t\"\\\u00e9\U0001F600\n"
        DOUBLED = "$${a} %%{b} $$ %% $$${c} $ % {}"
        NESTED  = "a ${"b ${"c"}"}"
        IF      = "%{if var.replicas > 1}many%{else}one%{endif}%{ if false }never%{ endif }"
        FOR     = "%{ for at, zone in ["a", "b"] ~} ${at}:${zone}, %{~ endfor }"
        TRIMMED = "a  ${~ "b" ~}  c"

        PLAIN = <<EOT
  no \n escapes, "quotes" and # no comments
$${kept} ${var.greeting}EOT
  EOT

        EMPTY = <<EOT
EOT

        INDENTED = <<-EOT
          first

            deeper
          ${var.greeting} at the start
        EOT

        LOOP = <<-EOT
          %{ for worker in var.workers ~}
          server ${worker.name}
          %{ endfor ~}
          end
        EOT

        LINE_BY_LINE = <<-EOT
          start

          %{~ for worker in var.workers }
          server ${worker.name}
          %{~ endfor }
        EOT

        IN_A_CALL = trimspace(<<-EOT
          inside
        EOT
        )
      }
    }

    task "references" {
      driver = "raw_exec"
      config {
        command = "/bin/true"
      }
      env {
        QUOTED  = "${attr.kernel.name}"
        BARE    = attr.cpu.arch
        SEVERAL = "${node.unique.name}/${meta.rack}:${NOMAD_PORT_http}"
        DASH    = "${attr.unique.network.ip-address}"
        INDEXED = "${meta["rack"]}"
        SPACED  = "${ ANY_NAME }"
        CALLED  = upper("${node.datacenter}")
        BRACE   = "{\"port\":${NOMAD_PORT_http}}"
      }
    }
  }

  dynamic "group" {
    for_each = local.by_name
    labels   = ["worker-${group.key}"]

    content {
      dynamic "task" {
        for_each = group.value
        iterator = port
        labels   = ["port-${port.value}"]

        content {
          driver = "raw_exec"
          config {
            command = "/bin/true"
          }
          env {
            WHERE = "${group.key} ${port.key} ${port.value} ${NOMAD_TASK_NAME}"
          }
        }
      }
    }
  }
}
