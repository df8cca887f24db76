//! The layout of a description: fields, sections and tables.

use drover_schemas::{Conditions, Time, printable};
use serde_json::Value;

use crate::table::{Columns, Layout};

/// The most rows of a list within a description.
pub(super) const LISTED: usize = 50;

#[derive(Default)]
pub(super) struct Page(pub String);

impl Page {
    /// An empty value is left out.
    pub fn field(&mut self, name: &str, value: impl ToString) {
        let value = printable(&value.to_string());
        if !value.is_empty() {
            self.0 += &format!("{:14}{value}\n", format!("{name}:"));
        }
    }

    pub fn section(&mut self, title: &str, body: &str) {
        self.0 += &format!("\n{}:\n", printable(title));
        body.lines().for_each(|line| self.0 += &format!("  {}\n", printable(line)));
    }

    pub fn table<const N: usize>(
        &mut self,
        title: &str,
        header: [&str; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) {
        let rows: Vec<Vec<String>> = [header.map(String::from)].into_iter().chain(rows).map(Vec::from).collect();
        if rows.len() > 1 {
            self.section(title, &Columns::default().render(&rows));
        }
    }

    pub fn objects(&mut self, title: &str, layout: Layout, objects: &[Value]) {
        let more = objects.len().checked_sub(LISTED + 1).map(|count| format!("and {} more\n", count + 1));
        if !objects.is_empty() {
            self.section(title, &(layout.render(&objects[..objects.len().min(LISTED)]) + &more.unwrap_or_default()));
        }
    }

    pub fn conditions(&mut self, conditions: &Conditions) {
        let rows = conditions.0.iter().map(|it| {
            [
                it.kind.clone(),
                format!("{:?}", it.status),
                ago(it.last_transition_time),
                it.reason.clone(),
                it.message.clone(),
            ]
        });
        self.table("Conditions", ["TYPE", "STATUS", "SINCE", "REASON", "MESSAGE"], rows);
    }
}

pub(super) fn ago(time: Time) -> String {
    format!("{} ago", Time::now().since(time).rounded())
}
