//! The job's blocks, with each `dynamic` one replaced by those that it stands for.

use super::{Attempt, Evaluator, all};
use crate::language::limits::{self, Problem};
use crate::language::syntax::{self, Body, Expression, Name};
use crate::language::value::Value;
use crate::{Attribute, Block, Place};

impl Evaluator<'_> {
    pub(super) fn block(&mut self, kind: &str, labels: &[Name], body: &Body, place: &Place) -> Attempt<Block> {
        self.job_blocks += 1;
        if self.job_blocks > limits::BLOCKS {
            return Err(self.fail(place, Problem::OverLimit(format!("the job has over {} blocks", limits::BLOCKS))));
        }
        self.add_to_job(place, kind.len() + labels.iter().map(|label| limits::STEP + label.len()).sum::<usize>())?;
        let attributes = all(body.attributes.iter().map(|attribute| self.attribute(attribute)));
        let blocks = all(body.blocks.iter().map(|block| match &*block.kind {
            "dynamic" => self.dynamic(block),
            kind => self.block(kind, &block.labels, &block.body, &block.place).map(|block| vec![block]),
        }));
        Ok(Block {
            kind: kind.into(),
            labels: labels.iter().map(Name::to_string).collect(),
            place: place.clone(),
            attributes: attributes?.into_iter().flatten().collect(),
            blocks: blocks?.into_iter().flatten().collect(),
        })
    }

    fn attribute(
        &mut self,
        syntax::Attribute { name, value, place }: &syntax::Attribute,
    ) -> Attempt<Option<Attribute>> {
        let value = self.value(value)?;
        self.add_to_job(place, name.len() + value.size())?;
        Ok((!value.is_null()).then(|| Attribute {
            name: name.to_string(),
            value: value.to_json(),
            place: place.clone(),
        }))
    }

    fn add_to_job(&mut self, place: &Place, bytes: usize) -> Attempt<()> {
        self.job_bytes += bytes;
        if self.job_bytes > limits::JOB_BYTES {
            let message = format!("the job is larger than {} MiB", limits::JOB_BYTES >> 20);
            return Err(self.fail(place, Problem::OverLimit(message)));
        }
        self.spend(place, limits::STEP)
    }

    fn dynamic(&mut self, dynamic: &syntax::Block) -> Attempt<Vec<Block>> {
        let syntax::Block { body, place, .. } = dynamic;
        self.spend(place, (body.attributes.len() + body.blocks.len()) * limits::STEP)?;
        let kind = self.label(dynamic)?;
        self.allow_only(body, "a dynamic block", &["for_each", "iterator", "labels"], &["content"]);
        let contents: Vec<_> = body.blocks_of("content").collect();
        let (Some(collection), [content]) = (body.get("for_each"), contents.as_slice()) else {
            return Err(self.fail(place, "a dynamic block needs `for_each` and one `content` block"));
        };
        if !content.labels.is_empty() {
            self.fail(&content.place, "`content` takes no name; set `labels` beside it");
        }
        let iterator = match body.get("iterator") {
            Some(word) => word.as_name().ok_or_else(|| self.fail(&word.place, "expected a name without quotes"))?,
            None => kind,
        };
        let labels = body.get("labels");
        let rounds = self.pairs(collection)?.into_iter().map(|(key, value)| {
            let current = self.at(place, Value::object([("key".into(), key), ("value".into(), value)]))?;
            self.with_bound(iterator, current, |this| {
                let labels = labels.map(|labels| this.labels(labels)).transpose()?.unwrap_or_default();
                this.block(kind, &labels, &content.body, place)
            })
        });
        rounds.collect()
    }

    fn labels(&mut self, labels: &Expression) -> Attempt<Vec<Name>> {
        self.value_as(labels, |labels| labels.items()?.iter().map(Value::to_text).collect())
    }
}
