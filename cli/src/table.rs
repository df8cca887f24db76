//! Plain tables, as `kubectl` prints them: easy on the eye and on `awk`.

use drover_schemas::table::{age, text};
use drover_schemas::{Kind, Time, printable};
use serde_json::Value;

const GAP: usize = 3;

/// Columns that widen as rows arrive, so that a watch can go on printing.
#[derive(Default)]
pub(crate) struct Columns(Vec<usize>);

impl Columns {
    pub fn render(&mut self, rows: &[Vec<String>]) -> String {
        let cell = |text: &String| if text.is_empty() { "-".into() } else { printable(text) };
        let rows: Vec<Vec<String>> = rows.iter().map(|row| row.iter().map(cell).collect()).collect();
        for row in &rows {
            self.0.resize(self.0.len().max(row.len()), 0);
            self.0.iter_mut().zip(row).for_each(|(width, cell)| *width = cell.chars().count().max(*width));
        }
        let pad = |(cell, width): (&String, &usize)| cell.clone() + &" ".repeat(width + GAP - cell.chars().count());
        rows.iter()
            .map(|row| row.iter().zip(&self.0).map(pad).collect::<String>().trim_end().to_owned() + "\n")
            .collect()
    }
}

/// Which columns of a kind are shown.
#[derive(Clone, Copy)]
pub(crate) struct Layout {
    pub kind: &'static Kind,
    pub wide: bool,
    pub with_namespace: bool,
}

impl Layout {
    pub fn header(self) -> Vec<String> {
        self.cells("NAMESPACE".into(), "NAME".into(), "AGE".into(), |column| column.title.to_uppercase())
    }

    pub fn row(self, object: &Value) -> Vec<String> {
        let [namespace, name] = ["namespace", "name"].map(|field| text(&object["metadata"][field]));
        self.cells(namespace, name, age(object, Time::now()), |column| (column.cell)(object))
    }

    pub fn render(self, objects: &[Value]) -> String {
        let rows: Vec<Vec<String>> =
            [self.header()].into_iter().chain(objects.iter().map(|object| self.row(object))).collect();
        Columns::default().render(&rows)
    }

    fn cells(
        self,
        namespace: String,
        name: String,
        age: String,
        cell: impl Fn(&drover_schemas::table::Column) -> String,
    ) -> Vec<String> {
        let columns = |wide: bool| self.kind.table.iter().filter(move |column| column.wide == wide).map(&cell);
        let namespace = (self.with_namespace && self.kind.namespaced).then_some(namespace);
        namespace
            .into_iter()
            .chain([name])
            .chain(columns(false))
            .chain([age])
            .chain(columns(true).filter(|_| self.wide))
            .collect()
    }
}
