//! Changes values in a TOML document, and preserves its comments and layout.

use anyhow::{Context, Result, bail};
use serde_json::Value;
use toml_edit::visit_mut::{self, VisitMut};
use toml_edit::{Array, Decor, DocumentMut, InlineTable, Item, Table, TableLike};

/// Sets the value at `path`, and makes the tables that lead there. A table is set key by key, and
/// a list that only grows is extended.
pub fn set(document: &mut DocumentMut, path: &[&str], value: &Value) -> Result<()> {
    if let Some(members) = value.as_object() {
        let mut members = members.iter();
        return members.try_for_each(|(key, value)| set(document, &[path, &[key]].concat(), value));
    }
    let (key, parents) = path.split_last().context("the path is empty")?;
    let mut table: &mut dyn TableLike = document.as_table_mut();
    for parent in parents {
        if !table.contains_key(parent) {
            let mut new = Table::new();
            new.set_implicit(true);
            table.insert(parent, Item::Table(new));
        }
        let inner = table.get_mut(parent).and_then(Item::as_table_like_mut);
        table = inner.with_context(|| format!("its {parent:?} is not a table"))?;
    }
    match (table.get_mut(key).and_then(Item::as_value_mut), convert(value)?) {
        (Some(toml_edit::Value::Array(old)), toml_edit::Value::Array(new))
            if old.len() <= new.len()
                && old.iter().zip(&new).all(|(a, b)| a.as_str() == b.as_str()) =>
        {
            new.into_iter().skip(old.len()).for_each(|item| old.push(item));
        }
        (Some(old), mut new) => {
            // Keeps single quotes.
            if let Some(text) = new.as_str().filter(|_| is_literal(old)) {
                new = format!("'{text}'").parse().unwrap_or(new);
            }
            *new.decor_mut() = old.decor().clone();
            *old = new;
        }
        (None, new) => drop(table.insert(key, Item::Value(new))),
    }
    Ok(())
}

/// Removes what is at `path`, and the tables that this leaves empty. Comments above a removed
/// header stay, since they may belong to the table before it.
pub fn remove(document: &mut DocumentMut, path: &[&str]) {
    let Some(Item::Table(removed)) = remove_from(document.as_item_mut(), path) else { return };
    let (Some(comments), Some(position)) = (comments(removed.decor()), removed.position()) else {
        return;
    };
    let mut next = None;
    each_header(document, |table| {
        next = next.into_iter().chain(table.position().filter(|&it| it > position)).min();
    });
    each_header(document, |table| {
        if next.is_some() && table.position() == next {
            let own = table.decor().prefix().and_then(|it| it.as_str()).unwrap_or_default();
            let joined = format!("{comments}{own}");
            table.decor_mut().set_prefix(joined);
        }
    });
    if next.is_none() {
        let trailing = format!("{comments}{}", document.trailing().as_str().unwrap_or_default());
        document.set_trailing(trailing);
    }
}

/// The table at `path`, if it has a header of its own.
pub fn header<'a>(document: &'a mut DocumentMut, path: &[&str]) -> Option<&'a mut Table> {
    path.iter().try_fold(document.as_table_mut(), |table, key| table.get_mut(key)?.as_table_mut())
}

pub fn comments(decor: &Decor) -> Option<&str> {
    decor.prefix()?.as_str().filter(|prefix| prefix.contains('#'))
}

fn remove_from(item: &mut Item, path: &[&str]) -> Option<Item> {
    let (key, rest) = path.split_first()?;
    let table = item.as_table_like_mut()?;
    if rest.is_empty() {
        return table.remove(key);
    }
    let inner = table.get_mut(key)?;
    let removed = remove_from(inner, rest)?;
    match inner {
        Item::Table(inner) if comments(inner.decor()).is_some() => {}
        // An implicit table is printed only while it has values.
        Item::Table(inner) if removed.is_value() && !inner.is_empty() => inner.set_implicit(true),
        Item::Table(inner) if inner.is_empty() && (inner.is_implicit() || removed.is_value()) => {
            table.remove(key);
        }
        _ => {}
    }
    Some(removed)
}

fn each_header(document: &mut DocumentMut, visit: impl FnMut(&mut Table)) {
    struct Headers<F>(F);
    impl<F: FnMut(&mut Table)> VisitMut for Headers<F> {
        fn visit_table_mut(&mut self, table: &mut Table) {
            if !table.is_implicit() && !table.is_dotted() {
                self.0(table);
            }
            visit_mut::visit_table_mut(self, table);
        }
    }
    Headers(visit).visit_document_mut(document);
}

fn is_literal(value: &toml_edit::Value) -> bool {
    let toml_edit::Value::String(text) = value else { return false };
    text.display_repr().starts_with('\'')
}

fn convert(value: &Value) -> Result<toml_edit::Value> {
    Ok(match value {
        Value::Null => bail!("a value to be copied is not a finite number"),
        Value::Bool(is_on) => (*is_on).into(),
        Value::Number(number) => number.to_string().parse()?,
        Value::String(text) => text.into(),
        Value::Array(items) => items.iter().map(convert).collect::<Result<Array>>()?.into(),
        Value::Object(members) => {
            let members = members.iter().map(|(key, value)| Ok((key, convert(value)?)));
            members.collect::<Result<InlineTable>>()?.into()
        }
    })
}
