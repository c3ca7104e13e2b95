//! A plan as one HTML page. It has no script and loads nothing.

mod chart;
mod memory;
mod modules;
mod tensors;
mod tiles;
mod timeline;
mod trade;
mod tree;
mod verdict;

use maud::{DOCTYPE, Markup, PreEscaped, html};
use shardwise::Plan;

use self::tiles::Tiles;
use crate::played::Played;
use crate::summary::{job, subject};

const STYLE: &str = include_str!("style.css");

pub fn page(plan: &Plan) -> String {
    let (played, mut tiles) = (Played::new(plan), Tiles::new(plan));
    let sections = [
        ("Verdict", verdict::section(plan)),
        ("Model", modules::section(plan, &mut tiles)),
        ("Tensors", tensors::section(plan, &mut tiles)),
        ("Timeline", timeline::section(played.as_ref())),
        ("Memory", memory::section(plan, played.as_ref())),
        ("Memory against time", trade::section(plan)),
    ];
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { (plan.model.name) " on " (plan.cluster.devices) " x " (plan.cluster.name) }
                style { (PreEscaped(STYLE)) }
            }
            body {
                (tiles.definitions())
                header {
                    p.brand { "Shardwise plan" }
                    h1 { (plan.model.name) }
                    p { (subject(plan).trim_start_matches(&format!("{}: ", plan.model.name))) " · " (job(plan)) }
                }
                main { @for (title, body) in sections { section { h2 { (title) } (body) } } }
            }
        }
    };
    page.into_string() + "\n"
}

/// The page in a frame of its own, so that it and the notebook leave each other's styles alone.
pub fn notebook_cell(plan: &Plan) -> String {
    let style = "width: 100%; height: 44em; border: 1px solid #8884; border-radius: 8px; resize: vertical";
    html! { iframe sandbox="" title="Shardwise plan" style=(style) srcdoc=(page(plan)) {} }.into_string()
}

/// Names, each after the colour of its class.
fn legend<'a>(entries: impl IntoIterator<Item = (&'a str, String)>) -> Markup {
    html! { ul.legend { @for (class, text) in entries { li { i class=(class) {} (text) } } } }
}

/// Parts side by side, in a bar whose full width is `whole`.
fn bar<'a>(parts: impl IntoIterator<Item = (&'a str, f64)>, whole: f64) -> Markup {
    let widths = parts.into_iter().map(|(class, own)| (class, 100.0 * own / whole));
    html! {
        span.bar {
            @for (class, width) in widths.filter(|own| own.1 >= 0.05) {
                i class=(class) style=(format!("width:{:.1}%", width.min(100.0))) {}
            }
        }
    }
}
