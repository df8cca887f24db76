# The services that the templates list, and one service for each answer that a check can get.
variable "port" { type = number }

locals {
  checks = {
    status-200          = { path = "/200" }
    status-204          = { path = "/204" }
    status-300          = { path = "/300/500" }
    status-304          = { path = "/304" }
    status-404          = { path = "/404" }
    status-429          = { path = "/429" }
    status-500          = { path = "/500" }
    no-slash            = { path = "200" }
    endless-body        = { path = "/endless" }
    no-answer           = { path = "/slow", timeout = "1s" }
    redirect-to-200     = { path = "/301/200" }
    redirect-to-500     = { path = "/302/500" }
    redirect-to-nowhere = { path = "/301" }
    redirect-loop       = { path = "/loop" }
    redirect-9-times    = { path = "/hops/9" }
    redirect-10-times   = { path = "/hops/10" }
    redirect-to-other   = { path = "/302/http://127.0.0.2:${var.port}/200" }
    redirect-to-closed  = { path = "/302/http://127.0.0.1:1/200" }
    redirect-to-ftp     = { path = "/302/ftp://127.0.0.1/200" }
    post                = { path = "/method/POST", method = "POST" }
    post-303            = { path = "/303/method/GET", method = "POST" }
    post-307            = { path = "/307/method/POST", method = "POST" }
    head-301            = { path = "/301/method/HEAD", method = "HEAD" }
    host-kept           = { path = "/302/header/Host", host = "given" }
    token-kept          = { path = "/302/header/Authorization", host = "given" }
    token-not-passed-on = { path = "/302/http://127.0.0.2:${var.port}/header/Authorization", host = "given" }
    tcp-open            = { type = "tcp" }
    tcp-closed          = { type = "tcp", port = "closed" }
  }
}

job "services" {
  group "listed" {
    # In place of Nomad's own, which asks for a later Consul than conda-forge has.
    constraint {
      attribute = "${attr.consul.version}"
      operator  = "is_set"
    }
    network {
      port "idle" { static = var.port + 2 }
    }
    service {
      name = "listed"
      port = "idle"
      tags = ["b", "a"]
      meta {
        version = "1.2"
        copy    = "${NOMAD_ALLOC_INDEX}"
        empty   = ""
      }
    }
    service {
      name         = "numbered"
      port         = 1234
      address_mode = "host"
    }
    service {
      name = "sick"
      port = "idle"
      check {
        type     = "tcp"
        interval = "1s"
        timeout  = "1s"
      }
    }
    task "idle" {
      driver = "raw_exec"
      config {
        command = "sleep"
        args    = ["3600"]
      }
    }
  }

  # A group can have 20 services.
  dynamic "group" {
    for_each = chunklist(keys(local.checks), 19)
    labels   = ["checked-${group.key}"]
    content {
      network {
        port "http" { static = var.port + 10 * group.key }
        port "closed" { static = var.port + 10 * group.key + 1 }
      }
      task "server" {
        driver = "raw_exec"
        config {
          command = "python3"
          args    = ["local/server.py"]
        }
        template {
          destination = "local/server.py"
          data        = file("server.py")
        }
      }
      dynamic "service" {
        for_each = group.key == 0 ? ["native"] : []
        content {
          name     = service.value
          provider = "nomad"
          port     = "http"
          tags     = ["b", "a"]
        }
      }
      dynamic "service" {
        for_each = { for name in group.value : name => local.checks[name] }
        content {
          name     = service.key
          provider = "nomad"
          port     = "http"
          check {
            type     = lookup(service.value, "type", "http")
            path     = lookup(service.value, "path", "")
            port     = lookup(service.value, "port", "http")
            method   = lookup(service.value, "method", "")
            timeout  = lookup(service.value, "timeout", "30s")
            interval = "1s"
            dynamic "header" {
              for_each = can(service.value.host) ? [1] : []
              content {
                Host          = [service.value.host]
                Authorization = ["given"]
              }
            }
          }
        }
      }
    }
  }
}
