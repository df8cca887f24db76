//! Values as Go prints them, where the engine prints them otherwise.

use gotmpl::Value;

use super::Dialect;
use super::helpers::WRONG;

/// Each can be 64 KiB wide, or repeat the longest argument.
const MOST_VERBS: usize = 64;

/// As the verb `%v`.
pub(super) fn shown(value: &Value, dialect: Dialect) -> String {
    match dialect {
        Dialect::Nomad => with_leaves(value, &|leaf| match leaf {
            Value::Float(number) => float(*number),
            Value::Function(_) => String::new(),
            other => other.to_string(),
        }),
        _ => value.to_string(),
    }
}

fn with_leaves(value: &Value, leaf: &dyn Fn(&Value) -> String) -> String {
    match value {
        Value::List(items) => format!("[{}]", Vec::from_iter(items.iter().map(|it| with_leaves(it, leaf))).join(" ")),
        Value::Map(entries) => {
            let pairs =
                entries.iter().map(|(key, it)| format!("{}:{}", leaf(&key.clone().into()), with_leaves(it, leaf)));
            format!("map[{}]", Vec::from_iter(pairs).join(" "))
        }
        other => leaf(other),
    }
}

/// The fewest digits, with an exponent from a million on.
pub(super) fn float(number: f64) -> String {
    let scientific = format!("{number:e}");
    match scientific.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) if !(-4..6).contains(&exponent) => format!("{digits}e{exponent:+03}"),
        None if number.is_infinite() => if number > 0.0 { "+Inf" } else { "-Inf" }.into(),
        _ => number.to_string(),
    }
}

pub(super) fn quoted(text: &str) -> Result<Value, String> {
    built_in("printf", &["%q".into(), text.into()])
}

pub(super) fn call(name: &str, args: &[Value], dialect: Dialect) -> Result<Value, String> {
    match (name, args) {
        ("print", _) => {
            let mut text = String::new();
            for (at, value) in args.iter().enumerate() {
                let is_apart = at > 0 && args[at - 1..=at].iter().all(|it| it.as_str().is_none());
                text += if is_apart { " " } else { "" };
                text += &shown(value, dialect);
            }
            Ok(text.into())
        }
        ("println", _) => Ok((Vec::from_iter(args.iter().map(|it| shown(it, dialect))).join(" ") + "\n").into()),
        ("printf", [Value::String(format), ..]) if format.matches('%').count() > MOST_VERBS => {
            Err(format!("it has more than {MOST_VERBS} verbs"))
        }
        ("printf", [Value::String(format), rest @ ..]) if dialect == Dialect::Nomad => {
            built_in(name, &spelled_out(format, rest))
        }
        ("printf", _) | (_, [Value::Nil]) => built_in(name, args),
        _ => built_in(name, &[call("print", args, dialect)?]),
    }
}

/// The arguments of `printf`, with text in place of each that the engine would print otherwise than Go.
fn spelled_out(format: &str, values: &[Value]) -> Vec<Value> {
    let (mut values, mut rewritten, mut rest, mut position) = (values.to_vec(), String::new(), format, 0);
    while let Some((before, after)) = rest.split_once('%') {
        let (flags, after) =
            after.split_at(after.find(|c: char| !"+-# .0123456789".contains(c)).unwrap_or(after.len()));
        // After a verb that chooses its own argument, the positions are not known.
        let Some(verb) = after.chars().next().filter(|verb| !"[*".contains(*verb)) else { break };
        let text = match (verb, values.get(position)) {
            ('v', Some(Value::Float(number))) if !flags.contains(['.', '+', '0']) => Some(float(*number)),
            ('v' | 's', Some(many @ (Value::List(_) | Value::Map(_)))) => Some(shown(many, Dialect::Nomad)),
            ('q', Some(many @ (Value::List(_) | Value::Map(_)))) => {
                let quote = |leaf: &Value| super::json::text(&shown(leaf, Dialect::Nomad), false);
                Some(with_leaves(many, &quote))
            }
            _ => None,
        };
        rewritten += &format!("{before}%{flags}{}", if text.is_some() { 's' } else { verb });
        text.into_iter().for_each(|text| values[position] = text.into());
        (rest, position) = (&after[verb.len_utf8()..], position + usize::from(verb != '%'));
    }
    [(rewritten + rest).into()].into_iter().chain(values).collect()
}

/// The engine offers its own functions only to templates.
pub(super) fn built_in(name: &str, args: &[Value]) -> Result<Value, String> {
    let each: String = (0..args.len()).map(|position| format!(" (index . {position})")).collect();
    gotmpl::execute(&format!("{{{{{name}{each}}}}}"), &args.to_vec().into()).map(Value::from).map_err(|_| WRONG.into())
}
