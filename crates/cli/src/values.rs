//! The values of options, as people type them.

use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use shardwise::Objective;

pub fn objectives() -> impl TypedValueParser<Value = Objective> {
    one_of(&[("time", Objective::Time), ("bytes", Objective::Bytes)])
}

pub fn one_of<T: Copy + Send + Sync + 'static>(
    choices: &[(&'static str, T)],
) -> impl TypedValueParser<Value = T> + use<T> {
    let (names, choices) = (PossibleValuesParser::new(choices.iter().map(|&(name, _)| name)), choices.to_vec());
    names.try_map(move |word: String| {
        choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(&word)).map(|&(_, value)| value).ok_or(word)
    })
}

pub fn named<T: Copy + Send + Sync + 'static, const N: usize>(
    all: [T; N],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    one_of(&all.map(|own| (name(own), own)))
}

pub fn binding(text: &str) -> Result<(String, u64), &'static str> {
    let (name, size) = text.rsplit_once('=').ok_or("write NAME=SIZE, as in batch=64")?;
    if name.contains('=') {
        return Err("give each size its own --dim, as in --dim batch=64 --dim seq=4096");
    }
    Ok((name.trim().to_owned(), size.trim().parse().map_err(|_| "the size must be a whole number, as in batch=64")?))
}

fn positive(text: &str) -> Option<f64> {
    text.trim().replace('_', "").parse().ok().filter(|own: &f64| own.is_finite() && *own > 0.0)
}

pub fn tokens(text: &str) -> Result<f64, &'static str> {
    let (text, units) = (text.trim().to_lowercase(), [('k', 1e3), ('m', 1e6), ('b', 1e9), ('g', 1e9), ('t', 1e12)]);
    let scaled = units.iter().find_map(|&(unit, size)| Some((text.strip_suffix(unit)?, size)));
    // Before a unit, a comma may be a decimal point.
    let plain =
        if text.split(',').skip(1).all(|group| group.len() == 3) { text.replace(',', "") } else { text.clone() };
    let (number, size) = scaled.unwrap_or((&plain, 1.0));
    positive(number).map(|own| own * size).ok_or("give a positive number, such as 15T, 300B or 3e11")
}

pub fn price(text: &str) -> Result<f64, &'static str> {
    let text = ["/h", "/hr", "/hour"].iter().find_map(|per| text.trim().strip_suffix(per)).unwrap_or(text);
    positive(text.trim().trim_matches(['$', '€', '£', '¥']))
        .ok_or("give a positive amount for one device and hour, such as 2.50")
}

pub fn duration(text: &str) -> Result<Duration, &'static str> {
    text.parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or("give a number of seconds, such as 0.5")
}
