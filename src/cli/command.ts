import type { JobOptions } from "../engine/job_options.ts";
import type { Arguments, CommandUsage } from "./arguments.ts";

/** What a command has to say. */
export interface Report {
  /** For `--json`. */
  readonly json: unknown;
  /** For people. Text from a file is escaped by whoever puts it in a line. */
  lines(): Iterable<string>;
  /** Sentences beside the result: on standard error, or in the JSON as `notes`. Options in them become flags. */
  readonly notes?: readonly string[];
  /** The notes say what the command did, so they go to standard output, before the lines. */
  readonly notesAreResult?: boolean;
  /** Exit 1 although the command ran: a check failed, or the models differ. */
  readonly failed?: boolean;
}

/** One command of the program. */
export interface Command extends CommandUsage {
  /** Its exit status on a bad input, if that is not 1. */
  readonly troubleStatus?: number;
  /** `job` starts to show progress and to listen for Ctrl-C. */
  run(args: Arguments, job: () => JobOptions): Report | Promise<Report>;
}
