import { status } from "@grpc/grpc-js";

/** Every failure, the server's or the client's. A refused call changes nothing, so correct it and go on. */
export class BellwireError extends Error {
  override readonly name = "BellwireError";

  constructor(
    readonly code: status,
    message: string,
  ) {
    super(message);
  }
}

export function invalid(message: string): BellwireError {
  return new BellwireError(status.INVALID_ARGUMENT, message);
}
