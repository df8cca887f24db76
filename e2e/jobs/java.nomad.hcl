variable "folder" {}

job "hello" {
  type = "batch"
  group "hello" {
    restart { attempts = 0 }
    task "archive" {
      driver = "java"
      config {
        jar_path    = "local/hello.jar"
        jvm_options = ["-Dgreeting=hello"]
        args        = ["archive"]
      }
      artifact { source = "file://${var.folder}/hello.jar" }
      resources { memory = 256 }
    }
    task "class" {
      driver = "java"
      config {
        class      = "Hello"
        class_path = "${NOMAD_TASK_DIR}/hello.jar"
        args       = ["class"]
      }
      artifact { source = "file://${var.folder}/hello.jar" }
      resources { memory = 256 }
    }
  }
}
