mod examples;
mod generators;
mod properties;
