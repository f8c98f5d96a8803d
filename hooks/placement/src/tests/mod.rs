mod examples;
mod generators;
mod over_time;
mod properties;
