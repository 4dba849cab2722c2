AWSTemplateFormatVersion: "2010-09-09"
Transform: AWS::Serverless-2016-10-31
Description: Lakemark loads files that land in S3 into Delta, Iceberg or Parquet tables, exactly once.

# Every parameter has a working default. docs/deployment.md is the manual.
Parameters:
  # Jobs.
  JobName:
    Type: String
    Default: orders
    AllowedPattern: "[a-z][a-z0-9_]{0,63}"
    Description: Names the one job, its table's folder and its table in Athena.
  JobOptions:
    Type: String
    Default: ""
    MaxLength: 2048 # A function's whole environment holds 4 KB.
    Description: Further keys of the one job, such as partition_by = ["year"], encoding = "shift_jis"
  ConfigFile:
    Type: String
    Default: ""
    AllowedPattern: "([A-Za-z0-9_.-]+\\.toml)?"
    Description: For many jobs, a file in infra/config/, such as lakemark.toml. It replaces JobName and JobOptions.
  Variables:
    Type: String
    Default: ""
    MaxLength: 1024
    AllowedPattern: "([A-Za-z0-9_]+=[^,]*(,[A-Za-z0-9_]+=[^,]*)*)?"
    Description: Values for the config's variables, joined by commas, such as stage=prod,region=eu
  AlarmEmail:
    Type: String
    Default: ""
    AllowedPattern: "([^@\\s]+@[^@\\s]+)?"
    Description: Receives the alarms, once it confirms the subscription.

  # Data.
  SourceBucket:
    Type: String
    Default: ""
    AllowedPattern: "([a-z0-9][a-z0-9.-]{1,61}[a-z0-9])?"
    Description: An existing bucket in this account and region to load from. Empty creates one.
  SourcePrefix:
    Type: String
    Default: ""
    AllowedPattern: "([^/*?$]+/)*"
    ConstraintDescription: must be empty or end in /, with no leading /, and no *, ? or $
    Description: The folder to load from, such as exports/orders/. Empty is the whole bucket.
  LakeBucket:
    Type: String
    Default: ""
    AllowedPattern: "([a-z0-9][a-z0-9.-]{1,61}[a-z0-9])?"
    Description: An existing bucket in this region for the tables. Empty creates one.
  LakePrefix:
    Type: String
    Default: ""
    AllowedPattern: "([^/*?$]+/)*"
    ConstraintDescription: must be empty or end in /, with no leading /, and no *, ? or $
    Description: The folder above the tables, such as tables/. Empty is the top of the bucket.
  BucketPrefix:
    Type: String
    Default: lakemark
    AllowedPattern: "[a-z0-9][a-z0-9-]{0,23}"
    Description: Starts the names of created buckets. Each stack in an account and region needs its own.
  LedgerTable:
    Type: String
    Default: ""
    AllowedPattern: "([A-Za-z0-9_.-]{3,255})?"
    Description: The DynamoDB table that an earlier stack or a restore left. Empty creates one.
  GlueDatabase:
    Type: String
    Default: lakemark
    AllowedPattern: "[a-z0-9_]{0,255}"
    Description: The Glue database in which Athena finds the tables. Empty uses no catalog.
  CreateGlueDatabase:
    Type: String
    Default: "true"
    AllowedValues: ["true", "false"]
    Description: Choose false if that database exists.
  TransferAcceleration:
    Type: String
    Default: "false"
    AllowedValues: ["true", "false"]
    Description: Costs extra. Existing buckets must have it enabled, and no dot in their names.
  RequesterPays:
    Type: String
    Default: "false"
    AllowedValues: ["true", "false"]
    Description: Agrees to pay for requests to requester-pays buckets.

  # Access.
  KmsKeyArn:
    Type: String
    Default: ""
    AllowedPattern: "(arn:[a-z-]+:kms:[a-z0-9-]+:\\d{12}:key/[A-Za-z0-9-]+)?"
    Description: The KMS key of the buckets and the ledger. Empty leaves the keys to AWS.
  OtherKeyArns:
    Type: String
    Default: ""
    AllowedPattern: "(arn:[^,\\s]+(,arn:[^,\\s]+)*)?"
    Description: KMS keys of an existing source bucket, the Glue catalog, secrets or topics, joined by commas.
  S3Encryption:
    Type: String
    Default: ""
    AllowedValues: ["", AES256, "aws:kms", "aws:kms:dsse"]
    Description: The encryption header that a bucket's policy demands on writes. The KMS kinds name KmsKeyArn.
  UseFipsEndpoints:
    Type: String
    Default: "false"
    AllowedValues: ["true", "false"]
    Description: Calls AWS at its FIPS endpoints, which only some regions have. Not with TransferAcceleration.
  IcebergInGlue:
    Type: String
    Default: "false"
    AllowedValues: ["true", "false"]
    Description: Choose true if jobs keep Iceberg tables in GlueDatabase, as compaction then commits there too.
  TableBucketArn:
    Type: String
    Default: ""
    AllowedPattern: "(arn:[^:]+:s3tables:[^/]+/[^/]+)?"
    Description: The S3 Tables bucket in which jobs have their targets or inputs.
  SecretArns:
    Type: String
    Default: ""
    AllowedPattern: "(arn:[^,\\s]+(,arn:[^,\\s]+)*)?"
    Description: The Secrets Manager secrets that jobs name, as full ARNs joined by commas.
  TopicArns:
    Type: String
    Default: ""
    AllowedPattern: "(arn:[^,\\s]+(,arn:[^,\\s]+)*)?"
    Description: The SNS topics that jobs notify, joined by commas.
  EventBusArns:
    Type: String
    Default: ""
    AllowedPattern: "(arn:[^,\\s]+(,arn:[^,\\s]+)*)?"
    Description: The EventBridge buses that jobs notify, joined by commas.
  ExtraPolicyArn:
    Type: String
    Default: ""
    AllowedPattern: "(arn:[^,\\s]+)?"
    Description: A managed policy for all three functions, for jobs that reach further buckets.
  SubnetIds:
    Type: String
    Default: ""
    AllowedPattern: "(subnet-[0-9a-f]+(,subnet-[0-9a-f]+)*)?"
    Description: Private subnets to run in, joined by commas. Empty runs outside any VPC.
  SecurityGroupIds:
    Type: String
    Default: ""
    AllowedPattern: "(sg-[0-9a-f]+(,sg-[0-9a-f]+)*)?"
    Description: The security groups for those subnets, joined by commas.

  # Grants for a config's jobs, in place of those that follow from the buckets and prefixes above.
  SourceBucketArns:
    Type: String
    Default: ""
    AllowedPattern: "(arn:[^,]+(,arn:[^,]+)*)?"
    Description: Leave this to lakemark stack. The buckets of SourceArns.
  SourceArns:
    Type: String
    Default: ""
    AllowedPattern: "(arn:[^,]+(,arn:[^,]+)*)?"
    Description: Leave this to lakemark stack. The objects that jobs only read.
  LakeBucketArns:
    Type: String
    Default: ""
    AllowedPattern: "(arn:[^,]+(,arn:[^,]+)*)?"
    Description: Leave this to lakemark stack. The buckets of LakeArns.
  LakeArns:
    Type: String
    Default: ""
    AllowedPattern: "(arn:[^,]+(,arn:[^,]+)*)?"
    Description: Leave this to lakemark stack. The tables and work folders.
  GlueArns:
    Type: String
    Default: ""
    AllowedPattern: "(arn:[^,]+(,arn:[^,]+)*)?"
    Description: Leave this to lakemark stack. The Glue tables that jobs keep.
  GlueInputArns:
    Type: String
    Default: ""
    AllowedPattern: "(arn:[^,]+(,arn:[^,]+)*)?"
    Description: Leave this to lakemark stack. The Glue tables that jobs only read.
  EventPattern:
    Type: String
    Default: ""
    Description: Leave this to lakemark stack. The events that start loads.

  # Capacity.
  Architecture:
    Type: String
    Default: x86_64
    AllowedValues: [x86_64, arm64]
    Description: Must be what sam build was given. arm64 costs a fifth less for each GB-second.
  MaxConcurrency:
    Type: Number
    Default: 8 # Leaves room for tick and compact under the small quota of a new account.
    MinValue: 2
    MaxValue: 1000
    Description: The most invocations of ingest at once.
  ReserveConcurrency:
    Type: String
    Default: "false"
    AllowedValues: ["true", "false"]
    Description: Sets that many of the account's invocations aside for ingest. 100 must stay unreserved.
  BatchingWindowSeconds:
    Type: Number
    Default: 5
    AllowedValues: [0, 1, 2, 3, 4, 5] # The queue's visibility time-out allows for 5.
    Description: How long Lambda gathers up to 100 messages. 0 starts loads soonest, with up to 10.
  IngestMemory:
    Type: Number
    Default: 1769
    MinValue: 512
    MaxValue: 10240
    Description: In MB. 1769 buys one vCPU.
  TickMemory:
    Type: Number
    Default: 512
    MinValue: 256
    MaxValue: 10240
    Description: In MB.
  CompactMemory:
    Type: Number
    Default: 1769
    MinValue: 512
    MaxValue: 10240
    Description: In MB.
  LogRetentionDays:
    Type: Number
    Default: 30
    AllowedValues: [1, 3, 5, 7, 14, 30, 60, 90, 120, 150, 180, 365, 400, 545, 731, 1096, 1827, 3653]
    Description: How long logs are kept.
  BacklogAlarmSeconds:
    Type: Number
    Default: 7200 # Above the 90 minutes for which a killed worker's messages stay hidden.
    MinValue: 60
    Description: The age of the oldest queued message that raises an alarm.
  WalAlarmBytes:
    Type: Number
    Default: 5000000000
    MinValue: 0
    Description: The log that a database keeps for a job's replication slot, above which an alarm is raised.

Rules:
  VpcIsWhole:
    Assertions:
      - AssertDescription: Give both SubnetIds and SecurityGroupIds, or neither.
        Assert: !Or
          - !And [!Equals [!Ref SubnetIds, ""], !Equals [!Ref SecurityGroupIds, ""]]
          - !And [!Not [!Equals [!Ref SubnetIds, ""]], !Not [!Equals [!Ref SecurityGroupIds, ""]]]
  ListsAreWhole:
    RuleCondition: !Not [!Equals [!Ref LakeArns, ""]]
    Assertions:
      - AssertDescription: LakeArns goes with the other parameters that lakemark stack prints.
        Assert: !Not
          - !Or
            - !Equals [!Ref ConfigFile, ""]
            - !Equals [!Ref SourceBucketArns, ""]
            - !Equals [!Ref SourceArns, ""]
            - !Equals [!Ref LakeBucketArns, ""]
            - !Equals [!Ref EventPattern, ""]
  TablesAreNotWatched:
    RuleCondition: !And
      - !Equals [!Ref LakeArns, ""]
      - !Not [!Equals [!Ref SourceBucket, ""]]
      - !Equals [!Ref SourceBucket, !Ref LakeBucket]
    Assertions:
      - AssertDescription: One bucket for both needs a SourcePrefix that leaves the tables out.
        Assert: !And
          - !Not [!Equals [!Ref SourcePrefix, ""]]
          - !Not [!Equals [!Ref SourcePrefix, !Ref LakePrefix]]
  KeyIsNotBypassed:
    RuleCondition: !And
      - !Not [!Equals [!Ref KmsKeyArn, ""]]
      - !Equals [!Ref LakeBucket, ""]
    Assertions:
      - AssertDescription: S3Encryption=AES256 would write the tables without KmsKeyArn. Choose aws:kms, or none.
        Assert: !Not [!Equals [!Ref S3Encryption, AES256]]

Conditions:
  HasConfig: !Not [!Equals [!Ref ConfigFile, ""]]
  CreatesSource: !Equals [!Ref SourceBucket, ""]
  HasLists: !And
    - !Not [!Equals [!Ref LakeArns, ""]]
    - !Not [!Equals [!Ref LakeBucketArns, ""]]
    - !Not [!Equals [!Ref SourceArns, ""]]
    - !Not [!Equals [!Ref SourceBucketArns, ""]]
  HasGlueList: !Not [!Equals [!Ref GlueArns, ""]]
  HasGlueInputs: !Not [!Equals [!Ref GlueInputArns, ""]]
  HasRule: !Or [!Not [!Condition CreatesSource], !Condition HasLists]
  HasSourcePrefix: !Not [!Equals [!Ref SourcePrefix, ""]]
  CreatesLake: !Equals [!Ref LakeBucket, ""]
  CreatesLedger: !Equals [!Ref LedgerTable, ""]
  HasCatalog: !Not [!Equals [!Ref GlueDatabase, ""]]
  CreatesDatabase: !And [!Condition HasCatalog, !Equals [!Ref CreateGlueDatabase, "true"]]
  Accelerates: !Equals [!Ref TransferAcceleration, "true"]
  PaysForRequests: !Equals [!Ref RequesterPays, "true"]
  UsesFips: !Equals [!Ref UseFipsEndpoints, "true"]
  HasKey: !Not [!Equals [!Ref KmsKeyArn, ""]]
  SendsEncryption: !Not [!Equals [!Ref S3Encryption, ""]]
  SendsKey: !And [!Condition HasKey, !Condition SendsEncryption, !Not [!Equals [!Ref S3Encryption, AES256]]]
  HasOtherKeys: !Not [!Equals [!Ref OtherKeyArns, ""]]
  CommitsInGlue: !Equals [!Ref IcebergInGlue, "true"]
  CommitsUnderKey: !And [!Condition CommitsInGlue, !Condition HasOtherKeys]
  HasTableBucket: !Not [!Equals [!Ref TableBucketArn, ""]]
  HasSecrets: !Not [!Equals [!Ref SecretArns, ""]]
  HasTopics: !Not [!Equals [!Ref TopicArns, ""]]
  HasBuses: !Not [!Equals [!Ref EventBusArns, ""]]
  HasExtraPolicy: !Not [!Equals [!Ref ExtraPolicyArn, ""]]
  InVpc: !And [!Not [!Equals [!Ref SubnetIds, ""]], !Not [!Equals [!Ref SecurityGroupIds, ""]]]
  Reserves: !Equals [!Ref ReserveConcurrency, "true"]
  Gathers: !Not [!Equals [!Ref BatchingWindowSeconds, "0"]]
  HasEmail: !Not [!Equals [!Ref AlarmEmail, ""]]

Globals:
  Function:
    CodeUri: ..
    Handler: bootstrap
    Runtime: provided.al2023
    Architectures: [!Ref Architecture]
    Layers:
      - !If [HasConfig, !Ref ConfigLayer, !Ref AWS::NoValue]
    VpcConfig: !If
      - InVpc
      - SubnetIds: !Split [",", !Ref SubnetIds]
        SecurityGroupIds: !Split [",", !Ref SecurityGroupIds]
      - !Ref AWS::NoValue
    Environment:
      # An empty variable counts as unset.
      Variables:
        LAKEMARK_STACK: !Ref AWS::StackName
        LAKEMARK_STATE: !If [CreatesLedger, !Sub "dynamodb://${Ledger}", !Sub "dynamodb://${LedgerTable}"]
        LAKEMARK_QUEUE_URL: !Ref WorkQueue
        LAKEMARK_S3_ACCELERATE: !If [Accelerates, "true", ""]
        LAKEMARK_S3_REQUESTER_PAYS: !If [PaysForRequests, "true", !Ref AWS::NoValue]
        LAKEMARK_S3_ENCRYPTION: !If [SendsEncryption, !Ref S3Encryption, !Ref AWS::NoValue]
        # Given a KMS header and no key, S3 takes the AWS-managed key, not the bucket's default.
        LAKEMARK_S3_KMS_KEY_ID: !If [SendsKey, !Ref KmsKeyArn, !Ref AWS::NoValue]
        AWS_USE_FIPS_ENDPOINT: !If [UsesFips, "true", !Ref AWS::NoValue]
        LAKEMARK_VARS: !Ref Variables
        # With a config, the variables below it are ignored.
        LAKEMARK_CONFIG: !If [HasConfig, !Sub "/opt/${ConfigFile}", ""]
        LAKEMARK_JOB: !Ref JobName
        LAKEMARK_SOURCE: !Sub
          - s3://${Bucket}/${SourcePrefix}
          - Bucket: !If [CreatesSource, !Ref NewSourceBucket, !Ref SourceBucket]
        LAKEMARK_TARGET: !Sub
          - s3://${Bucket}/${LakePrefix}${JobName}/
          - Bucket: !If [CreatesLake, !Ref NewLakeBucket, !Ref LakeBucket]
        LAKEMARK_GLUE_TABLE: !If [HasCatalog, !Sub "${GlueDatabase}.${JobName}", ""]
        LAKEMARK_OPTIONS: !Ref JobOptions

Resources:
  # Data. It outlives the stack, and the ledger and the lake are only of use together.

  Ledger:
    Type: AWS::DynamoDB::Table
    Condition: CreatesLedger
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      BillingMode: PAY_PER_REQUEST
      AttributeDefinitions:
        - { AttributeName: pk, AttributeType: S }
        - { AttributeName: sk, AttributeType: S }
      KeySchema:
        - { AttributeName: pk, KeyType: HASH }
        - { AttributeName: sk, KeyType: RANGE }
      PointInTimeRecoverySpecification:
        PointInTimeRecoveryEnabled: true
      SSESpecification: !If
        - HasKey
        - { SSEEnabled: true, SSEType: KMS, KMSMasterKeyId: !Ref KmsKeyArn }
        - !Ref AWS::NoValue

  NewSourceBucket:
    Type: AWS::S3::Bucket
    Condition: CreatesSource
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    # S3 sends a test event as it saves the notification, and fails if it may not.
    DependsOn: WorkQueuePolicy
    Properties:
      BucketName: !Sub ${BucketPrefix}-landing-${AWS::AccountId}-${AWS::Region}
      AccelerateConfiguration: !If [Accelerates, { AccelerationStatus: Enabled }, !Ref AWS::NoValue]
      BucketEncryption:
        ServerSideEncryptionConfiguration:
          - !If
            - HasKey
            - ServerSideEncryptionByDefault: { SSEAlgorithm: "aws:kms", KMSMasterKeyID: !Ref KmsKeyArn }
              BucketKeyEnabled: true
            - ServerSideEncryptionByDefault: { SSEAlgorithm: AES256 }
      PublicAccessBlockConfiguration:
        BlockPublicAcls: true
        BlockPublicPolicy: true
        IgnorePublicAcls: true
        RestrictPublicBuckets: true
      LifecycleConfiguration:
        Rules:
          - Id: abort-abandoned-uploads
            Status: Enabled
            AbortIncompleteMultipartUpload: { DaysAfterInitiation: 7 }
      # No filter: filters are URL-encoded, and ingest drops events that belong to no job.
      NotificationConfiguration:
        QueueConfigurations:
          - Event: s3:ObjectCreated:*
            Queue: !GetAtt WorkQueue.Arn

  NewSourceBucketPolicy:
    Type: AWS::S3::BucketPolicy
    Condition: CreatesSource
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      Bucket: !Ref NewSourceBucket
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: RequireTls
            Effect: Deny
            Principal: "*"
            Action: s3:*
            Resource: [!GetAtt NewSourceBucket.Arn, !Sub "${NewSourceBucket.Arn}/*"]
            Condition:
              Bool: { "aws:SecureTransport": "false" }

  NewLakeBucket:
    Type: AWS::S3::Bucket
    Condition: CreatesLake
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      BucketName: !Sub ${BucketPrefix}-lake-${AWS::AccountId}-${AWS::Region}
      AccelerateConfiguration: !If [Accelerates, { AccelerationStatus: Enabled }, !Ref AWS::NoValue]
      BucketEncryption:
        ServerSideEncryptionConfiguration:
          - !If
            - HasKey
            - ServerSideEncryptionByDefault: { SSEAlgorithm: "aws:kms", KMSMasterKeyID: !Ref KmsKeyArn }
              BucketKeyEnabled: true
            - ServerSideEncryptionByDefault: { SSEAlgorithm: AES256 }
      PublicAccessBlockConfiguration:
        BlockPublicAcls: true
        BlockPublicPolicy: true
        IgnorePublicAcls: true
        RestrictPublicBuckets: true
      LifecycleConfiguration:
        Rules:
          # A killed worker cannot abort its upload, and the parts are billed.
          - Id: abort-abandoned-uploads
            Status: Enabled
            AbortIncompleteMultipartUpload: { DaysAfterInitiation: 1 }

  NewLakeBucketPolicy:
    Type: AWS::S3::BucketPolicy
    Condition: CreatesLake
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      Bucket: !Ref NewLakeBucket
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: RequireTls
            Effect: Deny
            Principal: "*"
            Action: s3:*
            Resource: [!GetAtt NewLakeBucket.Arn, !Sub "${NewLakeBucket.Arn}/*"]
            Condition:
              Bool: { "aws:SecureTransport": "false" }

  # Retained too: deleting a database deletes every table in it, whoever made it.
  Database:
    Type: AWS::Glue::Database
    Condition: CreatesDatabase
    DeletionPolicy: RetainExceptOnCreate
    UpdateReplacePolicy: Retain
    Properties:
      CatalogId: !Ref AWS::AccountId
      DatabaseInput:
        Name: !Ref GlueDatabase
        Description: Tables that Lakemark loads.

  # Queues. One carries both S3's events and the work that tick and ingest hand on.

  WorkQueue:
    Type: AWS::SQS::Queue
    Properties:
      SqsManagedSseEnabled: true # S3 cannot send to a queue under the AWS-managed KMS key.
      VisibilityTimeout: 5405 # Six function timeouts and the batching window, as AWS advises.
      MessageRetentionPeriod: 604800 # 7 days. A dead letter keeps its age, so it gets 7 more.
      RedrivePolicy:
        deadLetterTargetArn: !GetAtt DeadLetterQueue.Arn
        maxReceiveCount: 20 # Retries come within a minute, so five would not outlast a short outage.

  DeadLetterQueue:
    Type: AWS::SQS::Queue
    Properties:
      SqsManagedSseEnabled: true
      MessageRetentionPeriod: 1209600 # 14 days, the most that SQS allows.

  # Lambda's records of failed ticks and compactions. Apart, because ingest cannot take them.
  FailedInvocations:
    Type: AWS::SQS::Queue
    Properties:
      SqsManagedSseEnabled: true
      MessageRetentionPeriod: 1209600

  WorkQueuePolicy:
    Type: AWS::SQS::QueuePolicy
    Properties:
      Queues: [!Ref WorkQueue]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - !If
            - CreatesSource
            - Effect: Allow
              Principal: { Service: s3.amazonaws.com }
              Action: sqs:SendMessage
              Resource: !GetAtt WorkQueue.Arn
              Condition:
                StringEquals:
                  aws:SourceAccount: !Ref AWS::AccountId
                ArnEquals:
                  # Spelt out, because a reference to the bucket would make a cycle.
                  aws:SourceArn: !Sub arn:${AWS::Partition}:s3:::${BucketPrefix}-landing-${AWS::AccountId}-${AWS::Region}
            - !Ref AWS::NoValue
          - !If
            - HasRule
            - Effect: Allow
              Principal: { Service: events.amazonaws.com }
              Action: sqs:SendMessage
              Resource: !GetAtt WorkQueue.Arn
              Condition:
                ArnEquals:
                  aws:SourceArn: !GetAtt SourceRule.Arn
            - !Ref AWS::NoValue

  # An existing bucket's notifications can only be replaced as a whole, so the stack leaves them
  # alone and listens through EventBridge. enable_eventbridge.py turns that on.
  SourceRule:
    Type: AWS::Events::Rule
    Condition: HasRule
    Properties:
      Description: Sends the source's new files to Lakemark.
      EventPattern: !If
        - HasLists
        - !Ref EventPattern
        - source: [aws.s3]
          detail-type: [Object Created]
          detail:
            bucket:
              name: [!Ref SourceBucket]
            object: !If
              - HasSourcePrefix
              # Both spellings of dt=1/, as AWS does not say whether these keys are encoded.
              - key:
                  - prefix: !Ref SourcePrefix
                  - prefix: !Join ["%3D", !Split ["=", !Ref SourcePrefix]]
              - !Ref AWS::NoValue
      Targets:
        - { Id: ingest, Arn: !GetAtt WorkQueue.Arn }

  # Functions. Their log format stays Text, which passes their JSON lines and metrics unchanged.

  # The Rust builder ships only the binary, so the config travels as a layer, under /opt.
  ConfigLayer:
    Type: AWS::Serverless::LayerVersion
    Condition: HasConfig
    Properties:
      LayerName: !Sub ${AWS::StackName}-config
      ContentUri: config/
      RetentionPolicy: Delete

  IngestFunction:
    Type: AWS::Serverless::Function
    Metadata:
      BuildMethod: rust-cargolambda
      BuildProperties: { Binary: ingest }
    Properties:
      Description: Loads the files that S3 events and queued work name.
      MemorySize: !Ref IngestMemory
      EphemeralStorage: { Size: 2048 } # Two writers may each spill 400 MB of rows.
      Timeout: 900
      Role: !GetAtt IngestRole.Arn
      LoggingConfig: { LogGroup: !Ref IngestLogs }
      # It continues long work through its own queue, which Lambda would stop after 16 hops.
      RecursiveLoop: Allow
      # Never below the cap: throttled messages drift towards the dead-letter queue.
      ReservedConcurrentExecutions: !If [Reserves, !Ref MaxConcurrency, !Ref AWS::NoValue]
      Events:
        Work:
          Type: SQS
          Properties:
            Queue: !GetAtt WorkQueue.Arn
            # Gathers many small files into one invocation, and so into one commit.
            BatchSize: !If [Gathers, 100, 10] # Lambda refuses more than 10 without a window.
            MaximumBatchingWindowInSeconds: !If [Gathers, !Ref BatchingWindowSeconds, 0]
            ScalingConfig: { MaximumConcurrency: !Ref MaxConcurrency }
            # Without this, SQS deletes the messages that the function reports as failed.
            FunctionResponseTypes: [ReportBatchItemFailures]

  TickFunction:
    Type: AWS::Serverless::Function
    Metadata:
      BuildMethod: rust-cargolambda
      BuildProperties: { Binary: tick }
    Properties:
      Description: Starts the runs that are due and finishes what a dead worker left.
      MemorySize: !Ref TickMemory
      Timeout: 300
      Role: !GetAtt TickRole.Arn
      LoggingConfig: { LogGroup: !Ref TickLogs }
      EventInvokeConfig:
        MaximumRetryAttempts: 0 # The next tick is the retry.
        MaximumEventAgeInSeconds: 60
        DestinationConfig:
          OnFailure: { Type: SQS, Destination: !GetAtt FailedInvocations.Arn }
      Events:
        Minute:
          Type: ScheduleV2
          Properties:
            ScheduleExpression: rate(1 minute)
            Input: "{}" # No job: whatever is due.
            OmitName: true # SAM's default name would collide between stacks.
            RetryPolicy: { MaximumEventAgeInSeconds: 60, MaximumRetryAttempts: 2 }

  CompactFunction:
    Type: AWS::Serverless::Function
    Metadata:
      BuildMethod: rust-cargolambda
      BuildProperties: { Binary: compact }
    Properties:
      Description: Packs small data files and removes dead ones.
      MemorySize: !Ref CompactMemory
      EphemeralStorage: { Size: 2048 } # For sorting.
      Timeout: 900
      Role: !GetAtt CompactRole.Arn
      LoggingConfig: { LogGroup: !Ref CompactLogs }
      EventInvokeConfig:
        MaximumRetryAttempts: 0 # The next hour is the retry.
        MaximumEventAgeInSeconds: 1800
        DestinationConfig:
          OnFailure: { Type: SQS, Destination: !GetAtt FailedInvocations.Arn }
      Events:
        Hour:
          Type: ScheduleV2
          Properties:
            ScheduleExpression: rate(1 hour)
            Input: "{}"
            OmitName: true
            RetryPolicy: { MaximumEventAgeInSeconds: 1800, MaximumRetryAttempts: 5 }

  IngestLogs:
    Type: AWS::Logs::LogGroup
    Properties:
      RetentionInDays: !Ref LogRetentionDays

  TickLogs:
    Type: AWS::Logs::LogGroup
    Properties:
      RetentionInDays: !Ref LogRetentionDays

  CompactLogs:
    Type: AWS::Logs::LogGroup
    Properties:
      RetentionInDays: !Ref LogRetentionDays

  # Permissions. The roles that SAM would generate reach every queue and log group in the account.
  # A Sid that starts with Lambda marks what the service does for a function; the code does the rest.

  TablePolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Description: Writes the ledger, the tables and their work folders.
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: KeepLedger
            Effect: Allow
            Action:
              - dynamodb:GetItem
              - dynamodb:BatchGetItem
              - dynamodb:Query
              - dynamodb:PutItem
              - dynamodb:DeleteItem
            Resource: !If
              - CreatesLedger
              - !GetAtt Ledger.Arn
              - !Sub arn:${AWS::Partition}:dynamodb:${AWS::Region}:${AWS::AccountId}:table/${LedgerTable}
          # No prefix condition: S3 answers 403 for a missing key unless the caller may list.
          - Sid: ListLake
            Effect: Allow
            Action: s3:ListBucket
            Resource: !If
              - HasLists
              - !Split [",", !Ref LakeBucketArns]
              - !Sub
                - arn:${AWS::Partition}:s3:::${Bucket}
                - Bucket: !If [CreatesLake, !Ref NewLakeBucket, !Ref LakeBucket]
          - Sid: WriteTablesAndWorkFolders
            Effect: Allow
            Action:
              - s3:GetObject
              - s3:PutObject
              - s3:DeleteObject
              - s3:AbortMultipartUpload
            Resource: !If
              - HasLists
              - !Split [",", !Ref LakeArns]
              - !If
                - HasConfig
                - - !Sub
                    - arn:${AWS::Partition}:s3:::${Bucket}/${LakePrefix}*
                    - Bucket: !If [CreatesLake, !Ref NewLakeBucket, !Ref LakeBucket]
                - - !Sub
                    - arn:${AWS::Partition}:s3:::${Bucket}/${LakePrefix}${JobName}/*
                    - Bucket: !If [CreatesLake, !Ref NewLakeBucket, !Ref LakeBucket]
                  - !Sub
                    - arn:${AWS::Partition}:s3:::${Bucket}/${LakePrefix}${JobName}.lakemark/*
                    - Bucket: !If [CreatesLake, !Ref NewLakeBucket, !Ref LakeBucket]
          - !If
            - CommitsInGlue
            - Sid: CommitToIceberg
              Effect: Allow
              Action: ["glue:GetTable", "glue:CreateTable", "glue:UpdateTable"]
              Resource: !If
                - HasGlueList
                - !Split [",", !Ref GlueArns]
                - - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:catalog
                  - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:database/${GlueDatabase}
                  - !Sub
                    - arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:table/${GlueDatabase}/${Table}
                    - Table: !If [HasConfig, "*", !Ref JobName]
            - !Ref AWS::NoValue
          - !If
            - CommitsUnderKey
            - Sid: UseCatalogKeyForIceberg
              Effect: Allow
              Action: ["kms:Decrypt", "kms:Encrypt", "kms:GenerateDataKey"]
              Resource: !Split [",", !Ref OtherKeyArns]
              Condition:
                StringLike:
                  kms:ViaService: [glue.*.amazonaws.com]
            - !Ref AWS::NoValue
          - !If
            - HasTableBucket
            - Sid: WriteTableBucket
              Effect: Allow
              Action:
                - s3tables:CreateTable
                - s3tables:GetTableMetadataLocation
                - s3tables:UpdateTableMetadataLocation
                - s3tables:GetTableData
                - s3tables:PutTableData
              Resource: [!Ref TableBucketArn, !Sub "${TableBucketArn}/table/*"]
            - !Ref AWS::NoValue
          - !If
            - HasKey
            - Sid: UseKey
              Effect: Allow
              Action: ["kms:Decrypt", "kms:GenerateDataKey"]
              Resource: !Ref KmsKeyArn
              Condition:
                StringLike:
                  kms:ViaService: [s3.*.amazonaws.com, dynamodb.*.amazonaws.com]
            - !Ref AWS::NoValue
          - !If
            - InVpc
            - Sid: LambdaJoinsVpc
              Effect: Allow
              Action:
                - ec2:CreateNetworkInterface
                - ec2:DeleteNetworkInterface
                - ec2:DescribeNetworkInterfaces
                - ec2:DescribeSubnets
                - ec2:AssignPrivateIpAddresses
                - ec2:UnassignPrivateIpAddresses
              Resource: "*" # Lambda accepts nothing narrower.
            - !Ref AWS::NoValue

  SourcePolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Description: Reads sources, hands work on, keeps the catalog and sends notifications.
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: ListSource
            Effect: Allow
            Action: s3:ListBucket
            Resource: !If
              - HasLists
              - !Split [",", !Ref SourceBucketArns]
              - !Sub
                - arn:${AWS::Partition}:s3:::${Bucket}
                - Bucket: !If [CreatesSource, !Ref NewSourceBucket, !Ref SourceBucket]
          - Sid: ReadSource
            Effect: Allow
            Action: ["s3:GetObject", "s3:GetObjectVersion"]
            Resource: !If
              - HasLists
              - !Split [",", !Ref SourceArns]
              - !Sub
                - arn:${AWS::Partition}:s3:::${Bucket}/${SourcePrefix}*
                - Bucket: !If [CreatesSource, !Ref NewSourceBucket, !Ref SourceBucket]
          - Sid: HandWorkOn
            Effect: Allow
            Action: sqs:SendMessage
            Resource: !GetAtt WorkQueue.Arn
          - !If
            - HasCatalog
            - Sid: KeepCatalog
              Effect: Allow
              Action:
                - glue:GetTable
                - glue:CreateTable
                - glue:UpdateTable
                - glue:BatchCreatePartition
                - glue:BatchUpdatePartition
                - glue:UpdatePartition
              Resource: !If
                - HasGlueList
                - !Split [",", !Ref GlueArns]
                - - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:catalog
                  - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:database/${GlueDatabase}
                  - !Sub
                    - arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:table/${GlueDatabase}/${Table}
                    - Table: !If [HasConfig, "*", !Ref JobName]
            - !Ref AWS::NoValue
          - !If
            - HasGlueInputs
            - Sid: ReadGlueInputs
              Effect: Allow
              Action: glue:GetTable
              Resource: !Split [",", !Ref GlueInputArns]
            - !Ref AWS::NoValue
          - !If
            - HasSecrets
            - Sid: ReadSecrets
              Effect: Allow
              Action: secretsmanager:GetSecretValue
              Resource: !Split [",", !Ref SecretArns]
            - !Ref AWS::NoValue
          - !If
            - HasTopics
            - Sid: NotifyTopics
              Effect: Allow
              Action: sns:Publish
              Resource: !Split [",", !Ref TopicArns]
            - !Ref AWS::NoValue
          - !If
            - HasBuses
            - Sid: NotifyBuses
              Effect: Allow
              Action: events:PutEvents
              Resource: !Split [",", !Ref EventBusArns]
            - !Ref AWS::NoValue
          - !If
            - HasOtherKeys
            - Sid: UseOtherKeys
              Effect: Allow
              Action: ["kms:Decrypt", "kms:GenerateDataKey"] # An encrypted topic needs both.
              Resource: !Split [",", !Ref OtherKeyArns]
              Condition:
                StringLike:
                  kms:ViaService: [s3.*.amazonaws.com, secretsmanager.*.amazonaws.com, sns.*.amazonaws.com]
            - !Ref AWS::NoValue
          - !If
            - HasOtherKeys
            - Sid: UseCatalogKey
              Effect: Allow
              Action: ["kms:Decrypt", "kms:Encrypt", "kms:GenerateDataKey"]
              Resource: !Split [",", !Ref OtherKeyArns]
              Condition:
                StringLike:
                  kms:ViaService: [glue.*.amazonaws.com] # KMS uses this suffix in every partition.
            - !Ref AWS::NoValue

  IngestRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: { Service: lambda.amazonaws.com }
            Action: sts:AssumeRole
      ManagedPolicyArns:
        - !Ref TablePolicy
        - !Ref SourcePolicy
        - !If [HasExtraPolicy, !Ref ExtraPolicyArn, !Ref AWS::NoValue]
      Policies:
        - PolicyName: ingest
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Sid: RetrySoon
                Effect: Allow
                Action: sqs:ChangeMessageVisibility
                Resource: !GetAtt WorkQueue.Arn
              - Sid: LambdaPollsQueue
                Effect: Allow
                Action: ["sqs:ReceiveMessage", "sqs:DeleteMessage", "sqs:GetQueueAttributes"]
                Resource: !GetAtt WorkQueue.Arn
              - Sid: LambdaWritesLogs
                Effect: Allow
                Action: ["logs:CreateLogStream", "logs:PutLogEvents"]
                Resource: !GetAtt IngestLogs.Arn

  TickRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: { Service: lambda.amazonaws.com }
            Action: sts:AssumeRole
      ManagedPolicyArns:
        - !Ref TablePolicy
        - !Ref SourcePolicy
        - !If [HasExtraPolicy, !Ref ExtraPolicyArn, !Ref AWS::NoValue]
      Policies:
        - PolicyName: tick
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Sid: LambdaRecordsFailures
                Effect: Allow
                Action: sqs:SendMessage
                Resource: !GetAtt FailedInvocations.Arn
              - Sid: LambdaWritesLogs
                Effect: Allow
                Action: ["logs:CreateLogStream", "logs:PutLogEvents"]
                Resource: !GetAtt TickLogs.Arn

  CompactRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: { Service: lambda.amazonaws.com }
            Action: sts:AssumeRole
      ManagedPolicyArns:
        - !Ref TablePolicy
        - !If [HasExtraPolicy, !Ref ExtraPolicyArn, !Ref AWS::NoValue]
      Policies:
        - PolicyName: compact
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Sid: LambdaRecordsFailures
                Effect: Allow
                Action: sqs:SendMessage
                Resource: !GetAtt FailedInvocations.Arn
              - Sid: LambdaWritesLogs
                Effect: Allow
                Action: ["logs:CreateLogStream", "logs:PutLogEvents"]
                Resource: !GetAtt CompactLogs.Arn

  # For people who use the CLI. The stack attaches these to nobody. Whoever repairs needs both:
  # as one policy, they would pass IAM's 6,144 characters with lists that the functions' can hold.

  ReadOnlyPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Description: Runs the lakemark commands that change nothing, and dry runs.
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: ReadLedger
            Effect: Allow
            Action: ["dynamodb:GetItem", "dynamodb:BatchGetItem", "dynamodb:Query"]
            Resource: !If
              - CreatesLedger
              - !GetAtt Ledger.Arn
              - !Sub arn:${AWS::Partition}:dynamodb:${AWS::Region}:${AWS::AccountId}:table/${LedgerTable}
          - Sid: ReadTablesAndWorkFolders
            Effect: Allow
            Action: s3:GetObject
            Resource: !If
              - HasLists
              - !Split [",", !Ref LakeArns]
              - !If
                - HasConfig
                - - !Sub
                    - arn:${AWS::Partition}:s3:::${Bucket}/${LakePrefix}*
                    - Bucket: !If [CreatesLake, !Ref NewLakeBucket, !Ref LakeBucket]
                - - !Sub
                    - arn:${AWS::Partition}:s3:::${Bucket}/${LakePrefix}${JobName}/*
                    - Bucket: !If [CreatesLake, !Ref NewLakeBucket, !Ref LakeBucket]
                  - !Sub
                    - arn:${AWS::Partition}:s3:::${Bucket}/${LakePrefix}${JobName}.lakemark/*
                    - Bucket: !If [CreatesLake, !Ref NewLakeBucket, !Ref LakeBucket]
          - Sid: ListLake
            Effect: Allow
            Action: s3:ListBucket
            Resource: !If
              - HasLists
              - !Split [",", !Ref LakeBucketArns]
              - !Sub
                - arn:${AWS::Partition}:s3:::${Bucket}
                - Bucket: !If [CreatesLake, !Ref NewLakeBucket, !Ref LakeBucket]
          - Sid: InspectSource
            Effect: Allow
            Action: ["s3:ListBucket", "s3:GetBucketNotification"] # doctor checks the events.
            Resource: !If
              - HasLists
              - !Split [",", !Ref SourceBucketArns]
              - !Sub
                - arn:${AWS::Partition}:s3:::${Bucket}
                - Bucket: !If [CreatesSource, !Ref NewSourceBucket, !Ref SourceBucket]
          - Sid: ReadSource
            Effect: Allow
            Action: s3:GetObject
            Resource: !If
              - HasLists
              - !Split [",", !Ref SourceArns]
              - !Sub
                - arn:${AWS::Partition}:s3:::${Bucket}/${SourcePrefix}*
                - Bucket: !If [CreatesSource, !Ref NewSourceBucket, !Ref SourceBucket]
          - Sid: FollowEvents
            Effect: Allow
            Action:
              - events:ListRuleNamesByTarget
              - events:DescribeRule
              - lambda:ListEventSourceMappings
            Resource: "*" # IAM accepts nothing narrower for the lists, and any rule may feed the queue.
          - Sid: CountMessages
            Effect: Allow
            Action: sqs:GetQueueAttributes
            Resource: [!GetAtt WorkQueue.Arn, !GetAtt DeadLetterQueue.Arn]
          - !If
            - HasCatalog
            - Sid: ReadCatalog
              Effect: Allow
              Action: glue:GetTable
              Resource: !If
                - HasGlueList
                - !Split [",", !Ref GlueArns]
                - - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:catalog
                  - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:database/${GlueDatabase}
                  - !Sub
                    - arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:table/${GlueDatabase}/${Table}
                    - Table: !If [HasConfig, "*", !Ref JobName]
            - !Ref AWS::NoValue
          - !If
            - HasTableBucket
            - Sid: ReadTableBucket
              Effect: Allow
              Action: ["s3tables:GetTableMetadataLocation", "s3tables:GetTableData"]
              Resource: [!Ref TableBucketArn, !Sub "${TableBucketArn}/table/*"]
            - !Ref AWS::NoValue
          - !If
            - HasGlueInputs
            - Sid: ReadGlueInputs
              Effect: Allow
              Action: glue:GetTable
              Resource: !Split [",", !Ref GlueInputArns]
            - !Ref AWS::NoValue
          - !If
            - HasSecrets
            - Sid: ReadSecrets
              Effect: Allow
              Action: secretsmanager:GetSecretValue
              Resource: !Split [",", !Ref SecretArns]
            - !Ref AWS::NoValue
          - !If
            - HasKey
            - Sid: UseKey
              Effect: Allow
              Action: kms:Decrypt
              Resource: !Ref KmsKeyArn
              Condition:
                StringLike:
                  kms:ViaService: [s3.*.amazonaws.com, dynamodb.*.amazonaws.com]
            - !Ref AWS::NoValue
          - !If
            - HasOtherKeys
            - Sid: UseOtherKeys
              Effect: Allow
              Action: kms:Decrypt
              Resource: !Split [",", !Ref OtherKeyArns]
              Condition:
                StringLike:
                  kms:ViaService: [s3.*.amazonaws.com, secretsmanager.*.amazonaws.com, glue.*.amazonaws.com]
            - !Ref AWS::NoValue

  RepairPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Description: Adds the lakemark commands that load and repair to the read-only policy.
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: WriteLedger
            Effect: Allow
            Action: ["dynamodb:PutItem", "dynamodb:DeleteItem"]
            Resource: !If
              - CreatesLedger
              - !GetAtt Ledger.Arn
              - !Sub arn:${AWS::Partition}:dynamodb:${AWS::Region}:${AWS::AccountId}:table/${LedgerTable}
          - Sid: WriteTablesAndWorkFolders
            Effect: Allow
            Action: ["s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
            Resource: !If
              - HasLists
              - !Split [",", !Ref LakeArns]
              - !If
                - HasConfig
                - - !Sub
                    - arn:${AWS::Partition}:s3:::${Bucket}/${LakePrefix}*
                    - Bucket: !If [CreatesLake, !Ref NewLakeBucket, !Ref LakeBucket]
                - - !Sub
                    - arn:${AWS::Partition}:s3:::${Bucket}/${LakePrefix}${JobName}/*
                    - Bucket: !If [CreatesLake, !Ref NewLakeBucket, !Ref LakeBucket]
                  - !Sub
                    - arn:${AWS::Partition}:s3:::${Bucket}/${LakePrefix}${JobName}.lakemark/*
                    - Bucket: !If [CreatesLake, !Ref NewLakeBucket, !Ref LakeBucket]
          - Sid: HandWorkOn
            Effect: Allow
            Action: sqs:SendMessage
            Resource: !GetAtt WorkQueue.Arn
          - Sid: TakeDeadLetters
            Effect: Allow
            Action: ["sqs:ReceiveMessage", "sqs:DeleteMessage"]
            Resource: !GetAtt DeadLetterQueue.Arn
          - !If
            - HasCatalog
            - Sid: KeepCatalog
              Effect: Allow
              Action:
                - glue:CreateTable
                - glue:UpdateTable
                - glue:GetPartitions
                - glue:BatchCreatePartition
                - glue:BatchUpdatePartition
                - glue:UpdatePartition
                - glue:BatchDeletePartition
              Resource: !If
                - HasGlueList
                - !Split [",", !Ref GlueArns]
                - - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:catalog
                  - !Sub arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:database/${GlueDatabase}
                  - !Sub
                    - arn:${AWS::Partition}:glue:${AWS::Region}:${AWS::AccountId}:table/${GlueDatabase}/${Table}
                    - Table: !If [HasConfig, "*", !Ref JobName]
            - !Ref AWS::NoValue
          - !If
            - HasTableBucket
            - Sid: WriteTableBucket
              Effect: Allow
              Action:
                - s3tables:CreateTable
                - s3tables:UpdateTableMetadataLocation
                - s3tables:PutTableData
              Resource: [!Ref TableBucketArn, !Sub "${TableBucketArn}/table/*"]
            - !Ref AWS::NoValue
          - !If
            - HasTopics
            - Sid: NotifyTopics
              Effect: Allow
              Action: sns:Publish
              Resource: !Split [",", !Ref TopicArns]
            - !Ref AWS::NoValue
          - !If
            - HasBuses
            - Sid: NotifyBuses
              Effect: Allow
              Action: events:PutEvents
              Resource: !Split [",", !Ref EventBusArns]
            - !Ref AWS::NoValue
          - !If
            - HasKey
            - Sid: UseKey
              Effect: Allow
              Action: kms:GenerateDataKey
              Resource: !Ref KmsKeyArn
              Condition:
                StringLike:
                  kms:ViaService: [s3.*.amazonaws.com, dynamodb.*.amazonaws.com]
            - !Ref AWS::NoValue
          - !If
            - HasOtherKeys
            - Sid: UseOtherKeys
              Effect: Allow
              Action: ["kms:Decrypt", "kms:GenerateDataKey"] # An encrypted topic needs both.
              Resource: !Split [",", !Ref OtherKeyArns]
              Condition:
                StringLike:
                  kms:ViaService: [s3.*.amazonaws.com, sns.*.amazonaws.com]
            - !Ref AWS::NoValue
          - !If
            - HasOtherKeys
            - Sid: UseCatalogKey
              Effect: Allow
              Action: ["kms:Encrypt", "kms:GenerateDataKey"]
              Resource: !Split [",", !Ref OtherKeyArns]
              Condition:
                StringLike:
                  kms:ViaService: [glue.*.amazonaws.com]
            - !Ref AWS::NoValue

  # Alarms.

  # Not encrypted: CloudWatch cannot publish under the AWS-managed key, and alarms hold no data.
  AlarmTopic:
    Type: AWS::SNS::Topic

  AlarmSubscription:
    Type: AWS::SNS::Subscription
    Condition: HasEmail
    Properties:
      TopicArn: !Ref AlarmTopic
      Protocol: email
      Endpoint: !Ref AlarmEmail

  DeadLettersAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: Messages are in the dead-letter queue. Mend the cause, then run lakemark redrive.
      Namespace: AWS/SQS
      MetricName: ApproximateNumberOfMessagesVisible
      Dimensions: [{ Name: QueueName, Value: !GetAtt DeadLetterQueue.QueueName }]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: ignore # An idle queue stops reporting.
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  BacklogAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: Work has waited too long. Look for failures or throttles, or raise MaxConcurrency.
      Namespace: AWS/SQS
      MetricName: ApproximateAgeOfOldestMessage
      Dimensions: [{ Name: QueueName, Value: !GetAtt WorkQueue.QueueName }]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: !Ref BacklogAlarmSeconds
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  FailuresAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: A run or a message failed. lakemark status and the logs say why.
      Namespace: Lakemark
      MetricName: Failures
      Dimensions: [{ Name: Stack, Value: !Ref AWS::StackName }]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  HeldFilesAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: Files are held, and their rows are not in the table. lakemark status says why.
      Namespace: Lakemark
      MetricName: HeldFiles
      Dimensions: [{ Name: Stack, Value: !Ref AWS::StackName }]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: ignore # A silent tick releases no file.
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  WalAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: A replication slot holds much log, which can fill its database's disk. lakemark status says why.
      Namespace: Lakemark
      MetricName: WalHeldBytes
      Dimensions: [{ Name: Stack, Value: !Ref AWS::StackName }]
      Statistic: Maximum
      Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: !Ref WalAlarmBytes
      TreatMissingData: ignore # A database that cannot be reached has freed nothing.
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  SilentTickAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: No tick for ten minutes, so no schedules, scans or recovery. Read tick's log.
      Namespace: Lakemark
      MetricName: Ticks
      Dimensions: [{ Name: Stack, Value: !Ref AWS::StackName }]
      Statistic: Sum
      Period: 300
      EvaluationPeriods: 2
      ComparisonOperator: LessThanThreshold
      Threshold: 1
      TreatMissingData: breaching
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  # A function that is killed, or cannot start, prints no metric of its own.
  CrashesAlarm:
    Type: AWS::CloudWatch::Alarm
    Properties:
      AlarmDescription: A function failed, timed out or ran out of memory. Read its log.
      Metrics:
        - { Id: crashes, Expression: SUM(METRICS()) }
        - Id: ingest
          ReturnData: false
          MetricStat:
            Metric:
              Namespace: AWS/Lambda
              MetricName: Errors
              Dimensions: [{ Name: FunctionName, Value: !Ref IngestFunction }]
            Stat: Sum
            Period: 300
        - Id: tick
          ReturnData: false
          MetricStat:
            Metric:
              Namespace: AWS/Lambda
              MetricName: Errors
              Dimensions: [{ Name: FunctionName, Value: !Ref TickFunction }]
            Stat: Sum
            Period: 300
        - Id: compact
          ReturnData: false
          MetricStat:
            Metric:
              Namespace: AWS/Lambda
              MetricName: Errors
              Dimensions: [{ Name: FunctionName, Value: !Ref CompactFunction }]
            Stat: Sum
            Period: 300
      EvaluationPeriods: 1
      ComparisonOperator: GreaterThanThreshold
      Threshold: 0
      TreatMissingData: notBreaching
      AlarmActions: [!Ref AlarmTopic]
      OKActions: [!Ref AlarmTopic]

  Dashboard:
    Type: AWS::CloudWatch::Dashboard
    Properties:
      DashboardName: !Sub ${AWS::StackName}-${AWS::Region} # Dashboards are shared by all regions.
      DashboardBody: !Sub |
        {"widgets": [
          {"type": "alarm", "width": 24, "height": 3, "properties": {
            "title": "Alarms",
            "alarms": [
              "${DeadLettersAlarm.Arn}", "${BacklogAlarm.Arn}", "${FailuresAlarm.Arn}",
              "${HeldFilesAlarm.Arn}", "${WalAlarm.Arn}", "${SilentTickAlarm.Arn}", "${CrashesAlarm.Arn}"]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Files loaded", "region": "${AWS::Region}", "stat": "Sum", "period": 60,
            "metrics": [
              ["Lakemark", "FilesLoaded", "Stack", "${AWS::StackName}"]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Rows", "region": "${AWS::Region}", "stat": "Sum", "period": 60,
            "metrics": [
              ["Lakemark", "RowsWritten", "Stack", "${AWS::StackName}"],
              ["Lakemark", "RowsRescued", "Stack", "${AWS::StackName}"]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Held files", "region": "${AWS::Region}", "stat": "Maximum", "period": 60,
            "metrics": [
              ["Lakemark", "HeldFiles", "Stack", "${AWS::StackName}"]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Messages", "region": "${AWS::Region}", "stat": "Maximum", "period": 60,
            "metrics": [
              ["AWS/SQS", "ApproximateNumberOfMessagesVisible", "QueueName", "${WorkQueue.QueueName}", {"label": "waiting"}],
              ["AWS/SQS", "ApproximateNumberOfMessagesNotVisible", "QueueName", "${WorkQueue.QueueName}", {"label": "in flight"}],
              ["AWS/SQS", "ApproximateNumberOfMessagesVisible", "QueueName", "${DeadLetterQueue.QueueName}", {"label": "dead"}]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Backlog age", "region": "${AWS::Region}", "stat": "Maximum", "period": 60,
            "metrics": [
              ["AWS/SQS", "ApproximateAgeOfOldestMessage", "QueueName", "${WorkQueue.QueueName}", {"label": "seconds"}]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Failures and crashes", "region": "${AWS::Region}", "stat": "Sum", "period": 60,
            "metrics": [
              ["Lakemark", "Failures", "Stack", "${AWS::StackName}"],
              ["AWS/Lambda", "Errors", "FunctionName", "${IngestFunction}", {"label": "ingest"}],
              ["AWS/Lambda", "Errors", "FunctionName", "${TickFunction}", {"label": "tick"}],
              ["AWS/Lambda", "Errors", "FunctionName", "${CompactFunction}", {"label": "compact"}]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Longest invocation", "region": "${AWS::Region}", "stat": "Maximum", "period": 60,
            "metrics": [
              ["AWS/Lambda", "Duration", "FunctionName", "${IngestFunction}", {"label": "ingest"}],
              ["AWS/Lambda", "Duration", "FunctionName", "${TickFunction}", {"label": "tick"}],
              ["AWS/Lambda", "Duration", "FunctionName", "${CompactFunction}", {"label": "compact"}]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Workers", "region": "${AWS::Region}", "stat": "Maximum", "period": 60,
            "metrics": [
              ["AWS/Lambda", "ConcurrentExecutions", "FunctionName", "${IngestFunction}", {"label": "ingest"}]]}},
          {"type": "metric", "width": 8, "height": 6, "properties": {
            "title": "Ticks and throttles", "region": "${AWS::Region}", "stat": "Sum", "period": 60,
            "metrics": [
              ["Lakemark", "Ticks", "Stack", "${AWS::StackName}"],
              ["AWS/Lambda", "Throttles", "FunctionName", "${IngestFunction}", {"label": "ingest throttled"}],
              ["AWS/Lambda", "Throttles", "FunctionName", "${TickFunction}", {"label": "tick throttled"}],
              ["AWS/Lambda", "Throttles", "FunctionName", "${CompactFunction}", {"label": "compact throttled"}]]}},
          {"type": "metric", "width": 24, "height": 4, "properties": {
            "title": "Log held for replication slots", "region": "${AWS::Region}", "stat": "Maximum", "period": 60,
            "metrics": [
              ["Lakemark", "WalHeldBytes", "Stack", "${AWS::StackName}"]]}},
          {"type": "log", "width": 24, "height": 6, "properties": {
            "title": "Warnings and errors", "region": "${AWS::Region}", "view": "table",
            "query": "SOURCE '${IngestLogs}' | SOURCE '${TickLogs}' | SOURCE '${CompactLogs}' | filter level in ['WARN', 'ERROR'] | fields @timestamp, @message | sort @timestamp desc | limit 50"}}
        ]}

Outputs:
  Source:
    Description: Put files here. With a config, it is granted unless SourceArns is set.
    Value: !Sub
      - s3://${Bucket}/${SourcePrefix}
      - Bucket: !If [CreatesSource, !Ref NewSourceBucket, !Ref SourceBucket]
  Target:
    Description: The table. With a config, the folder that is granted unless LakeArns is set.
    Value: !Sub
      - s3://${Bucket}/${LakePrefix}${Table}
      - Bucket: !If [CreatesLake, !Ref NewLakeBucket, !Ref LakeBucket]
        Table: !If [HasConfig, "", !Sub "${JobName}/"]
  State:
    Description: The ledger, for state in lakemark.toml or LAKEMARK_STATE.
    Value: !If [CreatesLedger, !Sub "dynamodb://${Ledger}", !Sub "dynamodb://${LedgerTable}"]
  QueueUrl:
    Description: The work queue, for queue_url in lakemark.toml or LAKEMARK_QUEUE_URL.
    Value: !Ref WorkQueue
  DeadLetterQueueUrl:
    Description: Messages that failed 20 times.
    Value: !Ref DeadLetterQueue
  FailedInvocationsUrl:
    Description: Lambda's records of failed ticks and compactions.
    Value: !Ref FailedInvocations
  GlueTable:
    Condition: HasCatalog
    Description: What to query in Athena.
    Value: !If [HasConfig, !Sub "${GlueDatabase}.*", !Sub "${GlueDatabase}.${JobName}"]
  TickFunctionName:
    Description: 'Invoke it with {"job": "NAME"} to run a job now.'
    Value: !Ref TickFunction
  CompactFunctionName:
    Description: 'Invoke it with {"job": "NAME"} to compact a table now.'
    Value: !Ref CompactFunction
  IngestRoleArn:
    Description: The role of ingest, for Lake Formation grants and for key and bucket policies.
    Value: !GetAtt IngestRole.Arn
  TickRoleArn:
    Description: The role of tick, for Lake Formation grants and for key and bucket policies.
    Value: !GetAtt TickRole.Arn
  CompactRoleArn:
    Description: The role of compact, for key and bucket policies, and for Lake Formation grants on Iceberg tables.
    Value: !GetAtt CompactRole.Arn
  ReadOnlyPolicyArn:
    Description: Attach it to people who inspect jobs and tables with the CLI.
    Value: !Ref ReadOnlyPolicy
  RepairPolicyArn:
    Description: Attach it, beside ReadOnlyPolicyArn, to people who also run and repair jobs.
    Value: !Ref RepairPolicy
  AlarmTopicArn:
    Description: Subscribe further receivers of alarms here.
    Value: !Ref AlarmTopic
  DashboardUrl:
    Description: The CloudWatch dashboard.
    Value: !Sub https://console.aws.amazon.com/cloudwatch/home?region=${AWS::Region}#dashboards:name=${Dashboard}
