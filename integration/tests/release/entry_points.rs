//! The main functions of the three programs. They parse this process's command line, which is the
//! test harness's, so each must report a usage error.

use std::process::ExitCode;

use anyhow::Result;

use crate::support::{exits_in_sandbox, in_sandbox};

const HOOK_MAIN: fn() -> ExitCode = berth_hooks::hook_main;
const SHIM_MAIN: fn() -> ExitCode = berth::shim_main;
const TOOL_MAIN: fn() -> ExitCode = berth::tool_main;

#[test]
fn the_hook_rejects_an_unknown_stage() -> Result<()> {
    in_sandbox(|| {
        assert_eq!(HOOK_MAIN(), ExitCode::FAILURE);
        Ok(())
    })
}

#[test]
fn the_shim_rejects_an_unknown_action() -> Result<()> {
    in_sandbox(|| {
        assert_eq!(SHIM_MAIN(), ExitCode::FAILURE);
        Ok(())
    })
}

#[test]
fn the_tool_exits_with_2_for_an_unknown_command() -> Result<()> {
    exits_in_sandbox(2, || {
        assert_eq!(TOOL_MAIN(), ExitCode::from(2));
        std::process::exit(2)
    })
}
