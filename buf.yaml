version: v2
modules:
  - path: proto
lint:
  use:
    - STANDARD
    - COMMENT_MESSAGE
    - COMMENT_RPC
    - COMMENT_SERVICE
  ignore_only:
    # Step and StepStream share their messages, so that a client encodes a step in one way.
    RPC_REQUEST_RESPONSE_UNIQUE: [proto/bellwire/v1/learning_service.proto]
    RPC_REQUEST_STANDARD_NAME: [proto/bellwire/v1/learning_service.proto]
    RPC_RESPONSE_STANDARD_NAME: [proto/bellwire/v1/learning_service.proto]
breaking:
  use:
    - FILE
