//! Arithmetic, comparison and logic. Each converts its operands, except for `==` and `!=`: `1 == "1"` is false.

use num_traits::Zero;

use super::{Attempt, Evaluator};
use crate::Place;
use crate::language::limits::Outcome;
use crate::language::number::Number;
use crate::language::syntax::Operator;
use crate::language::value::Value;

type Operand<'a> = (&'a Value, &'a Place);

impl Evaluator<'_> {
    pub(super) fn operate(&mut self, operator: Operator, left: Operand, right: Operand) -> Attempt<Value> {
        let (sizes, place) = ((left.0.size(), right.0.size()), right.1);
        let is_equality = matches!(operator, Operator::Equal | Operator::NotEqual);
        self.spend(place, if is_equality { sizes.0.min(sizes.1) } else { sizes.0 + sizes.1 })?;
        let numbers = |this: &mut Self| this.both(left, right, Value::to_number);
        let truth = match operator {
            Operator::Equal => left.0 == right.0,
            Operator::NotEqual => left.0 != right.0,
            Operator::Or => self.both(left, right, Value::to_bool).map(|(a, b)| a || b)?,
            Operator::And => self.both(left, right, Value::to_bool).map(|(a, b)| a && b)?,
            Operator::AtMost => numbers(self).map(|(a, b)| a <= b)?,
            Operator::AtLeast => numbers(self).map(|(a, b)| a >= b)?,
            Operator::Less => numbers(self).map(|(a, b)| a < b)?,
            Operator::Greater => numbers(self).map(|(a, b)| a > b)?,
            Operator::Add | Operator::Subtract | Operator::Multiply | Operator::Divide | Operator::Remainder => {
                let (a, b) = numbers(self)?;
                self.spend(place, a.size() + b.size())?;
                return self.at(place, calculate(operator, &a, &b).map(Value::Number));
            }
        };
        Ok(Value::Bool(truth))
    }

    fn both<T>(&mut self, left: Operand, right: Operand, convert: fn(&Value) -> Outcome<T>) -> Attempt<(T, T)> {
        let (left, right) = (self.at(left.1, convert(left.0)), self.at(right.1, convert(right.0)));
        Ok((left?, right?))
    }
}

fn calculate(operator: Operator, left: &Number, right: &Number) -> Outcome<Number> {
    let (a, b) = (left.exact(), right.exact());
    Number::new(match operator {
        Operator::Add => a + b,
        Operator::Subtract => a - b,
        Operator::Multiply => a * b,
        Operator::Divide if b.is_zero() => return Err("division by zero".into()),
        Operator::Divide => a / b,
        // Nomad's `5 % 0` is 5.
        _ if b.is_zero() => a.clone(),
        _ => a % b,
    })
}

pub fn negative(operand: &Value) -> Outcome<Value> {
    Number::new(-operand.to_number()?.exact()).map(Value::Number)
}
