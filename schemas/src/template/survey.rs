//! Goes through a parsed template once: checks its names, notes what it reads, and puts in the calls of [`STEP`], [`FIELD`] and [`PRINT`].

use std::collections::BTreeSet;

use gotmpl::parse::{ActionNode, CommandNode, Expr, ListNode, Node, Number, PipeNode, Pos, TemplateNode};

use super::{BUILT_IN, FIELD, NO_DOT, PRINT, Reads, STEP, SourceKind, functions, lookups};
use crate::problem::nearest;

pub(super) fn of(trees: &mut [(String, ListNode)]) -> Result<Survey, String> {
    let mut survey = Survey { defined: trees.iter().map(|(name, _)| name.clone()).collect(), ..Survey::default() };
    trees.iter_mut().try_for_each(|(_, tree)| survey.list(tree)).map(|()| survey)
}

#[derive(Default)]
pub(super) struct Survey {
    defined: BTreeSet<String>,
    /// For each block around the present place, those that it has declared so far.
    variables: Vec<BTreeSet<String>>,
    pub reads: Reads,
    pub fields: BTreeSet<String>,
    pub nests_data: bool,
}

impl Survey {
    fn list(&mut self, list: &mut ListNode) -> Result<(), String> {
        let mut nodes = vec![step(list.pos)];
        self.variables.push(BTreeSet::new());
        for mut node in std::mem::take(&mut list.nodes) {
            match &mut node {
                Node::List(inner) => self.list(inner)?,
                Node::Define(define) => self.list(&mut define.body)?,
                Node::Action(action) => {
                    self.pipe(&mut action.pipe)?;
                    let (pos, args) = (action.pos, vec![Expr::Identifier(action.pos, PRINT.into())]);
                    action.pipe.commands.extend(action.pipe.decl.is_empty().then_some(CommandNode { pos, args }));
                    nodes.push(step(pos));
                }
                Node::If(branch) | Node::Range(branch) | Node::With(branch) => {
                    self.variables.push(BTreeSet::new());
                    self.pipe(&mut branch.pipe)?;
                    branch.else_body.iter_mut().chain([&mut branch.body]).try_for_each(|body| self.list(body))?;
                    self.variables.pop();
                    nodes.push(step(branch.pos));
                }
                Node::Template(call) if !self.defined.contains(call.name.as_str()) => {
                    return Err(format!("line {}: no template {:?} is defined", call.pos.line, call.name));
                }
                Node::Template(TemplateNode { pipe: Some(pipe), .. }) => self.pipe(pipe)?,
                Node::Template(TemplateNode { pos, pipe, .. }) => {
                    *pipe = Some(calling(*pos, vec![Expr::Identifier(*pos, NO_DOT.into()), Expr::Dot(*pos)]));
                }
                Node::Text(_) | Node::Break(_) | Node::Continue(_) => {}
            }
            nodes.push(node);
        }
        self.variables.pop();
        list.nodes = nodes;
        Ok(())
    }

    fn pipe(&mut self, pipe: &mut PipeNode) -> Result<(), String> {
        for CommandNode { args, .. } in &mut pipe.commands {
            if let [Expr::Identifier(at, name), _, _, ..] = &args[..]
                && name == "secret"
            {
                return Err(format!(
                    "line {}: secret only reads a Secret, and issues nothing; give it just a path",
                    at.line
                ));
            }
            let mut first_argument = args.get(1).filter(|it| matches!(it, Expr::String(..))).cloned();
            for arg in args {
                self.expression(arg, first_argument.take().as_ref())?;
                call_for_fields(arg);
            }
        }
        if pipe.is_assign {
            return pipe.decl.iter().try_for_each(|name| self.variable(pipe.pos, name));
        }
        self.variables.last_mut().into_iter().for_each(|own| own.extend(pipe.decl.iter().map(|it| it.to_string())));
        Ok(())
    }

    fn variable(&self, at: Pos, name: &str) -> Result<(), String> {
        let is_known = name == "$" || self.variables.iter().any(|declared| declared.contains(name));
        if is_known { Ok(()) } else { Err(format!("line {}: the variable {name:.100} is not declared here", at.line)) }
    }

    fn expression(&mut self, expression: &mut Expr, first_argument: Option<&Expr>) -> Result<(), String> {
        if let Expr::Field(_, fields) | Expr::Variable(_, _, fields) | Expr::Chain(_, _, fields) = expression {
            self.fields.extend(fields.iter().map(ToString::to_string));
            self.nests_data |= fields.windows(2).any(|pair| pair[0] == "Data" && pair[1] == "data");
        }
        let (line, name) = match expression {
            Expr::Pipe(_, pipe) => return self.pipe(pipe),
            Expr::Chain(_, inner, _) => return self.expression(inner, None),
            Expr::Variable(at, name, _) => return self.variable(*at, name),
            Expr::Identifier(at, name) => (at.line, name.as_str()),
            _ => return Ok(()),
        };
        if !functions().chain(BUILT_IN).any(|known| known == name) {
            let hint = nearest(name, functions().chain(BUILT_IN)).map(|near| format!("; did you mean {near:?}?"));
            return Err(format!("line {line}: there is no function {name:?}{}", hint.unwrap_or_default()));
        }
        if matches!(name, "tree" | "safeTree") {
            self.reads.any_of.insert(SourceKind::ConfigMap);
        }
        match (lookups::kind_read_by(name), first_argument) {
            (None, _) => {}
            (Some(_), Some(Expr::String(_, path))) => {
                let source = lookups::source_of(name, path).map_err(|cause| format!("line {line}: {name}: {cause}"))?;
                self.reads.named.insert(source);
            }
            (Some(kind), _) => drop(self.reads.any_of.insert(kind)),
        }
        Ok(())
    }
}

/// The engine's own look-up knows neither methods nor zero values.
fn call_for_fields(expression: &mut Expr) {
    let (Expr::Field(pos, fields) | Expr::Variable(pos, _, fields) | Expr::Chain(pos, _, fields)) = expression else {
        return;
    };
    let (pos, fields) = (*pos, std::mem::take(fields));
    if fields.is_empty() {
        return;
    }
    let owner = std::mem::replace(expression, Expr::Dot(pos));
    let names = fields.iter().map(|name| Expr::String(pos, name.as_str().into()));
    let args = [Expr::Identifier(pos, FIELD.into()), owner].into_iter().chain(names);
    *expression = Expr::Pipe(pos, calling(pos, args.collect()));
}

fn calling(pos: Pos, args: Vec<Expr>) -> PipeNode {
    PipeNode { pos, decl: Vec::new(), commands: vec![CommandNode { pos, args }], is_assign: false }
}

fn step(pos: Pos) -> Node {
    let line = Expr::Number(pos, Number::Int(pos.line.try_into().unwrap_or(0)));
    Node::Action(ActionNode { pos, pipe: calling(pos, vec![Expr::Identifier(pos, STEP.into()), line]) })
}
