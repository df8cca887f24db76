//! Live progress per group: bars on a terminal, and a line for each change anywhere else.

use std::cell::RefCell;
use std::collections::BTreeMap;

use drover_schemas::{GroupStatus, Job, printable};
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

pub(crate) struct Progress {
    bars: MultiProgress,
    /// By job and group.
    rows: RefCell<BTreeMap<(String, String), ProgressBar>>,
}

impl Progress {
    pub fn new() -> Self {
        Self { bars: MultiProgress::new(), rows: RefCell::default() }
    }

    pub fn show(&self, job: &Job) {
        let name = job.metadata.name.clone().unwrap_or_default();
        for group in &job.status.groups {
            let title = format!("{name}/{}", group.name);
            let mut rows = self.rows.borrow_mut();
            let bar = rows.entry((name.clone(), group.name.clone())).or_insert_with(|| self.bar(&title));
            // On a terminal the cause gets lines of its own, so that it is never cut off.
            let text = match (summary(job, group), printable(&group.message)) {
                (counts, cause) if cause.is_empty() => counts,
                (counts, cause) if self.bars.is_hidden() => format!("{counts} ({cause})"),
                (counts, cause) => format!("{counts}\n    {cause}"),
            };
            if self.bars.is_hidden() && bar.message() != text {
                note!("  {title}: {text}");
            }
            bar.set_length(group.desired.into());
            bar.set_position(u64::from(if job.spec.job_type.is_finite() { group.complete } else { group.healthy }));
            bar.set_message(text);
        }
    }

    pub fn finish(&self, job: &str) {
        self.rows.borrow().iter().filter(|((name, _), _)| name == job).for_each(|(_, bar)| bar.finish_and_clear());
    }

    pub fn note(&self, line: &str) {
        self.bars.suspend(|| note!("{line}"));
    }

    fn bar(&self, title: &str) -> ProgressBar {
        let style = ProgressStyle::with_template("  {prefix:16} [{bar:12}] {elapsed:>3} {msg}");
        let style = style.map_or_else(|_| ProgressStyle::default_bar(), |style| style.progress_chars("=> "));
        let bar = self.bars.add(ProgressBar::new(0).with_style(style).with_prefix(title.to_owned()));
        if !self.bars.is_hidden() {
            bar.enable_steady_tick(std::time::Duration::from_millis(250));
        }
        bar
    }
}

fn summary(job: &Job, group: &GroupStatus) -> String {
    let GroupStatus { desired, running, healthy, complete, .. } = group;
    let mut text = match job.spec.job_type.is_finite() {
        _ if job.spec.stop => format!("{running} running"),
        false => format!("{healthy}/{desired} healthy, {running} running"),
        true => format!("{complete}/{desired} complete, {running} running"),
    };
    for (count, word) in
        [(group.failed, "failed"), (group.unplaced, "unplaced")].into_iter().filter(|(count, _)| *count > 0)
    {
        text += &format!(", {count} {word}");
    }
    text
}
