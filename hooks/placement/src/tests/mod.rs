mod examples;
mod generators;
mod machines;
mod over_time;
mod properties;
