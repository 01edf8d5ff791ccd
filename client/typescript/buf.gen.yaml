version: v2
clean: true
inputs:
  - directory: ../../proto
plugins:
  - local: node_modules/.bin/protoc-gen-ts_proto
    out: src/generated
    strategy: all
    opt:
      - outputServices=grpc-js
      # Seeds and counters may pass 2^53, where a number is no longer exact.
      - forceLong=bigint
      - importSuffix=.js
      - outputJsonMethods=false
      - useExactTypes=false
      - exportCommonSymbols=false
      - removeEnumPrefix=true
      - unrecognizedEnum=false
      - annotateFilesWithVersion=false
