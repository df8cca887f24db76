variable "folder" {}

job "once" {
  type = "batch"
  group "once" {
    task "write" {
      driver = "raw_exec"
      config {
        command = "/bin/sh"
        args    = ["-c", "echo $NOMAD_ALLOC_ID >> ${var.folder}/journal"]
      }
    }
  }
}
