# Templates that keep their task from starting.
locals {
  templates = {
    waits-for-key       = "{{ key \"app/none\" }}"
    waits-for-safe-ls   = "{{ range safeLs \"deep\" }}{{ end }}"
    waits-for-safe-tree = "{{ range safeTree \"none\" }}{{ end }}"
    waits-for-variable  = "{{ with nomadVar \"site/none\" }}{{ end }}"
    fails-must-env      = "{{ mustEnv \"UNSET\" }}"
    fails-parse-int     = "{{ key \"app/spaced\" | parseInt }}"
    fails-parse-json    = "{{ parseJSON \"{\" }}"
    fails-base64        = "{{ base64Decode \"YQ\" }}"
    fails-divide        = "{{ 1 | divide 0 }}"
    fails-index         = "{{ index (split \",\" \"\") 0 }}"
  }
}

job "halts" {
  type = "batch"
  reschedule { attempts = 0 }

  dynamic "group" {
    for_each = local.templates
    labels   = [group.key]
    content {
      task "never" {
        driver = "raw_exec"
        config { command = "true" }
        logs { disabled = true }
        template {
          destination = "local/result"
          data        = group.value
        }
      }
    }
  }
}
