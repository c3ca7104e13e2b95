//! Sizes that a file gives as expressions of others, such as `past + 2*seq`.

use std::collections::BTreeMap;

pub(crate) fn is_name_character(character: char) -> bool {
    character.is_alphanumeric() || matches!(character, '_' | '.')
}

/// The names in an expression such as `past + 2*seq`, or the whole text if it is no expression.
pub(crate) fn names(expression: &str) -> Vec<&str> {
    let mut names = Vec::new();
    let parsed = Parser::run(expression, &mut |name| {
        names.push(name);
        Some(1 << 10)
    });
    if parsed.is_some() { names } else { vec![expression] }
}

/// The value of a name, or of an expression of names with `+ - * / //`, brackets, `Min` and `Max`.
pub(crate) fn evaluate(expression: &str, dims: &BTreeMap<String, u64>) -> Option<u64> {
    let value = |name: &str| dims.get(name).copied();
    value(expression).or_else(|| Parser::run(expression, &mut |name| value(name).map(i128::from))?.try_into().ok())
}

struct Parser<'a, 'f> {
    rest: &'a str,
    value_of: &'f mut dyn FnMut(&'a str) -> Option<i128>,
}

impl<'a, 'f> Parser<'a, 'f> {
    /// Bounds the depth of recursion.
    const LONGEST: usize = 500;

    fn run(text: &'a str, value_of: &'f mut dyn FnMut(&'a str) -> Option<i128>) -> Option<i128> {
        let mut parser = (text.len() <= Self::LONGEST).then_some(Self { rest: text, value_of })?;
        parser.sum().filter(|_| parser.rest.trim().is_empty())
    }

    fn take(&mut self, token: &str) -> bool {
        self.rest.trim_start().strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    fn sum(&mut self) -> Option<i128> {
        let mut value = self.product()?;
        loop {
            value = match () {
                () if self.take("+") => value.checked_add(self.product()?)?,
                () if self.take("-") => value.checked_sub(self.product()?)?,
                () => return Some(value),
            };
        }
    }

    fn product(&mut self) -> Option<i128> {
        let mut value = self.atom()?;
        loop {
            value = match () {
                () if self.take("*") => value.checked_mul(self.atom()?)?,
                () if self.take("//") || self.take("/") => value.checked_div_euclid(self.atom()?)?,
                () => return Some(value),
            };
        }
    }

    fn atom(&mut self) -> Option<i128> {
        let text = self.rest.trim_start();
        let word;
        (word, self.rest) = text.split_at(text.find(|c| !is_name_character(c)).unwrap_or(text.len()));
        if !self.take("(") {
            return if word.is_empty() { None } else { word.parse().ok().or_else(|| (self.value_of)(word)) };
        }
        let first = self.sum()?;
        let value = match word {
            "" | "floor" => first,
            "Min" if self.take(",") => first.min(self.sum()?),
            "Max" if self.take(",") => first.max(self.sum()?),
            _ => return None,
        };
        self.take(")").then_some(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expressions_follow_their_names() {
        let dims = BTreeMap::from([("batch".to_owned(), 6), ("seq".to_owned(), 700)]);
        assert_eq!(evaluate("((batch*seq)//batch)", &dims), Some(700));
        assert_eq!(evaluate("Min(512, seq) - 2*batch + 1", &dims), Some(501));
        assert_eq!(evaluate("batch - seq", &dims), None);
        assert_eq!(evaluate("u0", &dims), None);
        assert_eq!(names("past + 2*seq"), ["past", "seq"]);
        assert_eq!(names("batch size"), ["batch size"]);
    }
}
