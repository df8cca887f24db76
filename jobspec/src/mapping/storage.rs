//! Volumes, their mounts, the plugins that provide them, and a group's own disk.

use super::fields::Fields;
use super::names::{self, Statics};
use crate::draft::{Draft, Unless};

pub fn volumes(group: &mut Fields, statics: &Statics) -> Vec<Draft> {
    let volume = |mut fields: Fields| {
        let why = "it is a setting of the Volume";
        let access = fields.text("access_mode").unless("single-node-writer");
        let is_reader = access.as_ref().filter(|it| it.value.ends_with("reader-only")).map(|it| it.with(true));
        if let Some(access) = access.filter(|_| is_reader.is_none()) {
            fields.log.warn(&access.place, format!("access_mode has no effect: {why}"));
        }
        super::services::only_usual(&mut fields, "attachment_mode", "file-system", why);
        fields.ignore(&["mount_options"], why);
        fields.ignore(&["sticky"], "a host Volume is on one node, and so its users always are");
        let source = fields.text("source").map(|it| it.map(|it| statics.fill(&it)));
        if let Some(source) = source.as_ref().filter(|it| it.value.contains("${")) {
            fields
                .log
                .refuse(&source.place, "source: a volume's name is fixed; for one to each allocation, set per_alloc");
        }
        Draft::new(&fields.place)
            .and("name", fields.label().map(|it| names::part(&it)))
            .and("type", fields.choice("type", &["host", "csi"]).unless("host"))
            .and("source", source.map(|it| names::announced("volume", &it, names::long(&it.value), &fields.log)))
            .and("readOnly", fields.switch("read_only").or(is_reader))
            .and("perAlloc", fields.switch("per_alloc"))
    };
    group.blocks("volume").into_iter().map(volume).collect()
}

pub fn mounts(task: &mut Fields, statics: &Statics) -> Vec<Draft> {
    let mount = |mut fields: Fields| {
        fields.ignore(&["selinux_label"], "Drover does not label files for SELinux");
        if let Some(mode) = fields.text("propagation_mode").unless("private") {
            fields.log.refuse(&mode.place, "propagation_mode is not supported: give Docker a mount with bind_options");
        }
        // The task's folder is the root of what it sees.
        let absolute = |path: String| format!("/{}", statics.path(&path, false).trim_start_matches("../"));
        let destination = fields.text("destination").map(|it| it.map(absolute));
        if let Some(path) = destination.as_ref().filter(|it| it.value.contains("${")) {
            fields
                .log
                .refuse(&path.place, "destination: this is not known before the task runs; write the path itself");
        }
        Draft::new(&fields.place)
            .and("volume", fields.text("volume").map(|it| it.map(|it| names::part(&statics.fill(&it)))))
            .and("destination", destination)
            .and("readOnly", fields.switch("read_only"))
    };
    task.blocks("volume_mount").into_iter().map(mount).collect()
}

pub fn plugin(task: &mut Fields) -> Option<Draft> {
    let mut fields = task.block("csi_plugin")?;
    fields.ignore(&["health_timeout", "stage_publish_base_dir"], "the agent chooses it itself");
    let id = fields.text("id").map(|it| names::announced("plugin", &it, names::long(&it.value), &fields.log));
    let draft = Draft::new(&fields.place).and("id", id).and("type", fields.text("type"));
    Some(draft.and("mountDir", fields.text("mount_dir").unless("/csi")))
}

pub fn disk(group: &mut Fields) -> Draft {
    let mut fields = group.block_or_empty("ephemeral_disk");
    if let Some(size) = fields.amount("size").unless(300) {
        fields.log.warn(
            &size.place,
            "size has no effect: Drover reserves no disk, and a node that is nearly full takes no work",
        );
    }
    let migrates = fields.switch("migrate");
    if let Some(migrates) = &migrates {
        fields.log.warn(
            &migrates.place,
            "the data is kept on its node, and does not follow to another; for that, use a volume",
        );
    }
    Draft::new(&fields.place).and("sticky", fields.switch("sticky").or(migrates))
}
