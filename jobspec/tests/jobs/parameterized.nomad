// In the older spellings.
job encode {
  type = "batch"
  parameterized {
    payload       = "required"
    meta_required = ["input"]
    meta_optional = ["quality"]
  }
  meta = { quality = "high" }
  group work {
    count = "3"
    task run {
      driver = "raw_exec"
      config {
        command = "encode"
        args    = ["${NOMAD_META_input}"]
      }
      env = { "file.encoding" = "UTF-8" }
      dispatch_payload { file = "request.json" }
    }
  }
}
